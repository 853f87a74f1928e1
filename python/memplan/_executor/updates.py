"""Updates the model chunk by chunk: during the backward pass, or when the script calls step()."""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch.optim import Optimizer

from memplan._base.errors import Unsupported
from memplan._executor.chunk import Chunk, Member, is_movable
from memplan._executor.link import Link, Transfer
from memplan._executor.paged import Paged, Spent
from memplan._executor.partial_step import GroupSettings, PartialStep, can_fuse, settings_of
from memplan._torch.internals import unobserved


def _on_gradient(owner: weakref.ref[Updates], number: int, _: torch.Tensor) -> None:
    """The collector cannot see through a tensor's hooks, so a cycle through this one would never be freed."""
    if updates := owner():
        updates.take_gradient(number)


class Updates:
    """For one optimizer. Its own step() goes on to update whatever is in no chunk."""

    def __init__(
        self, link: Link, optimizer: Optimizer, in_backward: bool, fuse: bool, on_step: Callable[[], None]
    ) -> None:
        self._link, self._optimizer, self._in_backward, self._on_step = link, optimizer, in_backward, on_step
        self._fuse = fuse and can_fuse(optimizer)
        self.count = 0  # of chunks updated so far
        self._chunks: list[Chunk] = []  # in the order in which their gradients are expected
        self._members: list[tuple[Chunk, Member]] = []
        self._done: list[Chunk] = []
        self._ready: set[Member] = set()
        self._leaving: list[Transfer] = []
        self._leaving_is_large = False
        self._thread = link.updater()
        self._on_cpu: list[Future[list[Transfer]]] = []
        self._to_overlap: list[tuple[Chunk, list[Member]]] = []
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._applied_with: list[GroupSettings] | None = None
        self._loading: list[tuple[Chunk, Member, str, torch.Tensor]] = []
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            optimizer.register_state_dict_pre_hook(lambda _: self.settle()),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load),
        ]

    def add(self, chunk: Chunk) -> None:
        self._chunks.insert(0, chunk)
        for member in chunk.members:
            hook = functools.partial(_on_gradient, weakref.ref(self), len(self._members))
            self._members.append((chunk, member))
            self._hooks.append(member.parameter.register_post_accumulate_grad_hook(hook))
            for key, value in list(self._optimizer.state.get(member.parameter, {}).items()):
                if chunk.state_on_host and is_movable(value):
                    chunk.adopt_state(member, key, value)

    def take_gradient(self, number: int) -> None:
        chunk, member = self._members[number]
        with unobserved():
            if self._in_backward and chunk in self._done:
                warnings.warn(
                    "a step was skipped after its backward pass, in which the plan had applied it", stacklevel=2
                )
                self._end_round()
            if self._in_backward and not self._ready and not self._done:
                self._prefetch_from(0)
            self._ready.add(member)
            if not all(each in self._ready and each.has_gradient() for each in chunk.members):
                return
            self._ready.difference_update(chunk.members)
            if self._in_backward:
                self._applied_with = self._applied_with or [
                    settings_of(group) for group in self._optimizer.param_groups
                ]
                for updated in self._update(chunk):
                    updated.parameter.grad = Spent.of(updated.parameter)
            else:
                self._finish_leaving(chunk.gradients_on_host)
                if chunk.gradients_on_host:
                    self._leave(chunk, chunk.send_gradients())

    def _finish_leaving(self, needs_room: bool) -> None:
        if needs_room or self._leaving_is_large:
            for transfer in self._leaving:
                transfer.finish()
            self._leaving = []

    def _leave(self, chunk: Chunk, transfers: list[Transfer]) -> None:
        if transfers:
            self._leaving += transfers
            self._leaving_is_large = chunk.is_oversize

    def _prefetch_from(self, position: int) -> None:
        """One chunk's state comes in while the last one's goes out. A very large one waits until it is next."""
        for distance, chunk in enumerate(self._chunks[position:]):
            if (chunk.state_on_host or chunk.gradients_on_host) and not chunk.on_cpu and chunk not in self._done:
                if distance == 0 or not chunk.is_oversize:
                    chunk.prefetch(with_gradients=not self._in_backward)
                return

    def _update(self, chunk: Chunk) -> list[Member]:
        members = [member for member in chunk.members if member.has_gradient()]
        if not members:
            return []
        self._done.append(chunk)
        self.count += 1
        self._finish_leaving(chunk.state_on_host or chunk.gradients_on_host)
        step = PartialStep(self._optimizer, self._fuse)
        if chunk.on_cpu:
            leaving = chunk.leave_for_cpu(members)
            if later := [member for member in members if chunk.can_overlap(member)]:
                self._to_overlap.append((chunk, later))
            if now := [member for member in members if member not in later]:
                self._on_cpu.append(chunk.update_on_cpu(now, step, leaving, self._thread))
        else:
            leaving = chunk.update_on_gpu(members, step)
        self._leave(chunk, leaving)
        self._prefetch_from(self._chunks.index(chunk) + 1)
        return members

    def _end_round(self) -> None:
        self._finish_leaving(True)
        running, self._on_cpu = self._on_cpu, []
        for transfer in itertools.chain.from_iterable(future.result() for future in running):
            transfer.finish()
        # Gradients come in the opposite order to that in which the forward pass needs the weights.
        while self._to_overlap:
            chunk, members = self._to_overlap.pop()
            chunk.overlap_update(members, PartialStep(self._optimizer, self._fuse), self._thread)
        for chunk in self._chunks:
            chunk.drop_prefetched()
        self._chunks = list(dict.fromkeys([*self._done, *self._chunks]))
        self._done, self._ready, self._applied_with = [], set(), None

    def _update_the_rest(self) -> None:
        applied_with, now = self._applied_with, [settings_of(group) for group in self._optimizer.param_groups]
        with unobserved():
            for chunk in list(self._chunks):
                self._update(chunk)
            self._end_round()
        for chunk in self._chunks:
            for member in chunk.members:
                if not self._in_backward and member.parameter.grad is not None:
                    self._hidden.append((member.parameter, member.parameter.grad))
                member.parameter.grad = None
        if applied_with is not None and applied_with != now:
            raise Unsupported(
                "the optimizer's settings changed between backward() and step(), and the plan updates during the "
                "backward pass: plan again with enough --steps to include this"
            )

    def _before_step(
        self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._update_the_rest()
            return None

        def closure_then_update() -> Any:
            loss = closure()
            self._update_the_rest()
            return loss

        return args[:1], kwargs | {"closure": closure_then_update}

    def _after_step(self, *_: object) -> None:
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden = []
        self._on_step()

    def settle(self) -> None:
        """Makes the state on the host current."""
        for future in self._on_cpu:
            future.result()
        for chunk in self._chunks:
            chunk.finish_overlapped()
        self._link.synchronize()

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Holds back the state that lives on the host, which torch would put on the GPU."""
        self.settle()
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        number_of = {id(parameter): number for parameter, number in zip(parameters, numbers, strict=False)}
        state = {number: dict(entries) for number, entries in saved["state"].items()}
        self._loading = []
        for chunk in self._chunks:
            for member in chunk.members if chunk.state_on_host else ():
                entries = state.get(number_of.get(id(member.parameter)), {})
                for key, value in entries.items():
                    if is_movable(value):
                        self._loading.append((chunk, member, key, value))
                        entries[key] = None
        return saved | {"state": state}

    def _after_load(self, _: Optimizer) -> None:
        for chunk, member, key, value in self._loading:
            chunk.adopt_state(member, key, value.to(member.parameter.dtype) if value.is_floating_point() else value)
        self._loading = []

    def remove(self) -> None:
        """Brings everything back to the GPU."""
        with unobserved():
            self._end_round()
            self.settle()
            for hook in self._hooks:
                hook.remove()
            self._thread.shutdown()
            for member in (member for chunk in self._chunks for member in chunk.members):
                parameter = member.parameter
                if isinstance(parameter.grad, Paged | Spent):
                    parameter.grad = parameter.grad.clone() if member.has_gradient() else None
                state = self._optimizer.state.get(parameter, {})
                counts_on_host = not self._optimizer.param_groups[member.group].get("fused")
                for key, value in state.items():
                    if isinstance(value, torch.Tensor) and (value.dim() > 0 or key == "step"):
                        state[key] = value.to(
                            "cpu" if key == "step" and counts_on_host else parameter.device, copy=True
                        )
