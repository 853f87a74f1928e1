"""One chunk's gradients and optimizer state, and its update on the GPU."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from torch.optim import Optimizer

from memplan._executor.flat_state import FlatState, converted
from memplan._executor.link import Host, Link, Span, Transfer
from memplan._executor.member import Member, held_entries, paged_entry
from memplan._executor.ownership import is_movable
from memplan._executor.paged import Paged, Place
from memplan._executor.partial_step import PartialStep, Update
from memplan._formats.plan import ChunkPlacement
from memplan._torch.internals import version


@dataclasses.dataclass
class _Visit:
    """A paged gradient's or state tensor's copy on the device."""

    paged: Paged  # held so that its id is not reused
    place: Place
    host: Host
    copy: torch.Tensor
    writes: int  # to the paged tensor, when it was fetched


def _is_resident(member: Member, state: dict[str, Any]) -> bool:
    """Whether its weight, its gradient and its state are all ordinary tensors."""
    plain = torch.Tensor
    is_plain = not isinstance(member.parameter, Paged) and type(member.parameter.grad) is plain
    return is_plain and all(type(value) is plain for value in state.values())


def _update_resident(
    optimizer: Optimizer, members: list[Member], states: list[dict[str, Any]], step: PartialStep
) -> None:
    """Nothing has to move, so the optimizer works on its own state."""
    updates = []
    for member, state in zip(members, states, strict=True):
        parameter = member.parameter
        assert member.group is not None
        assert parameter.grad is not None
        updates.append(Update(member.group, parameter.detach(), parameter.grad, state, member.position))
    torch.autograd.graph.increment_version([member.parameter for member in members])
    step.run(updates)
    for member, state in zip(members, states, strict=True):
        if state:
            optimizer.state[member.parameter] = state


class Chunk:
    def __init__(self, link: Link, members: list[Member], placement: ChunkPlacement, is_oversize: bool) -> None:
        self._link, self.members, self.is_oversize = link, members, is_oversize
        self.on_cpu, self.overlaps = placement.update != "gpu", placement.update == "cpu_overlapped"
        self.gradients_on_host = placement.gradients == "host" or self.on_cpu
        self.state_on_host = placement.state == "host" or self.on_cpu
        self._arriving: list[Transfer] = []
        self._visits: dict[int, _Visit] = {}  # by the id of the paged tensor

    def send_gradients(self) -> list[Transfer]:
        return [transfer for member in self.members for transfer in member.send_gradient(self._link)]

    def send_state(self, optimizer: Optimizer) -> None:
        """Moves the state that was made or loaded outside the plan's updates."""
        for member in self.members if self.state_on_host else ():
            state = FlatState(optimizer.state.get(member.parameter, {}))
            for key in [key for key in state if is_movable(state[key]) and key not in held_entries(state)]:
                for transfer in self.store(state, key, state[key]):
                    transfer.finish()

    def store(self, state: dict[str, Any] | FlatState, key: str, value: torch.Tensor) -> list[Transfer]:
        """Makes the optimizer's entry a paged copy of `value`."""
        paged, host = paged_entry(self._link, value, pinned=not self.on_cpu)
        state[key] = paged
        if value.device == self._link.device:
            return [self._link.send(Span.of(value), host)]
        self._link.fill(paged.on_host(), value)
        return []

    def _fetch(self, value: object) -> None:
        if not isinstance(value, Paged):
            return
        visit = self._visits.get(id(value))
        if visit and visit.place is value.place and visit.writes == value.place.writes:
            return
        self._visits.pop(id(value), None)
        if host := value.own_host():
            value.place.home.wait_for_update()
            copy = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=self._link.device)
            self._visits[id(value)] = _Visit(value, value.place, host, copy, value.place.writes)
            self._arriving.append(self._link.fetch(host, Span.of(copy)))

    def prefetch(self, optimizer: Optimizer, members: list[Member], with_gradients: bool) -> None:
        for member in members:
            for value in FlatState(optimizer.state.get(member.parameter, {})).values():
                self._fetch(value)
            if with_gradients:
                self._fetch(member.parameter.grad)

    def drop_prefetched(self) -> None:
        self._arriving, self._visits = [], {}

    def update_on_gpu(self, optimizer: Optimizer, members: list[Member], step: PartialStep) -> list[Transfer]:
        """Returns the copies that take the state back to the host."""
        states = [optimizer.state.get(member.parameter, {}) for member in members]
        if not self.state_on_host and not self._visits and all(map(_is_resident, members, states)):
            _update_resident(optimizer, members, states, step)
            return []
        self.prefetch(optimizer, members if self.on_cpu else self.members, with_gradients=True)
        for transfer in self._arriving:
            transfer.finish()
        held = [held_entries(FlatState(state)) if self.state_on_host else set() for state in states]
        updates = []
        for member in members:
            if isinstance(member.parameter, Paged):
                member.parameter.place.begin_write("the optimizer")
        with contextlib.ExitStack() as stack:

            def on_device(value: Any) -> Any:
                if not isinstance(value, Paged):
                    return value
                if visit := self._visits.get(id(value)):
                    return visit.copy
                return value.within(*stack.enter_context(value.place.home.on_device(True)))

            for member, state in zip(members, states, strict=True):
                parameter = member.parameter
                assert member.group is not None
                weight = on_device(parameter) if isinstance(parameter, Paged) else parameter.detach()
                torch.autograd.graph.increment_version(parameter)
                entries = converted(state, on_device)
                updates.append(Update(member.group, weight, on_device(parameter.grad), entries, member.position))
            given = [dict(FlatState(update.state)) for update in updates]
            versions = [version(update.gradient) for update in updates]
            step.run(updates)
        leaving = []
        for i, (member, update) in enumerate(zip(members, updates, strict=True)):
            # Some optimizers write to the gradient, such as SGD with Nesterov momentum.
            gradient = self._visits.pop(id(member.parameter.grad), None)
            if gradient and (step.unscales or version(update.gradient) != versions[i]):
                self._send_back(gradient).finish()
            leaving += self._store_state(states[i], given[i], update.state, held[i])
            if states[i]:
                optimizer.state[member.parameter] = states[i]
        self._arriving = []
        return leaving

    def _send_back(self, visit: _Visit) -> Transfer:
        visit.place.writes += 1
        return self._link.send(Span.of(visit.copy), visit.host)

    def _store_state(
        self, own: dict[str, Any], given: dict[str, Any], stepped: dict[str, Any], held: set[str]
    ) -> list[Transfer]:
        updated = FlatState(stepped)
        if not given and self.state_on_host:
            # The optimizer may share a new tensor among all parameters, as bitsandbytes does its table of values.
            held = held_entries(updated)
        if not own:
            own.update(stepped)
        state, leaving = FlatState(own), []
        for key, value in updated.items():
            visit = self._visits.pop(id(state.get(key)), None)
            if isinstance(state.get(key), Paged) and value is given[key]:
                leaving += [self._send_back(visit)] if visit else []
            elif self.state_on_host and is_movable(value) and key not in held:
                leaving += self.store(state, key, value)
            else:
                state[key] = value
        return leaving
