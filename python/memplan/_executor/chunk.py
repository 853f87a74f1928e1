"""One chunk's gradients and optimizer state, and its update on the GPU or the CPU."""

from __future__ import annotations

import contextlib
import dataclasses
from concurrent.futures import Executor, Future

import torch

from memplan._executor.link import Link, Span, Transfer
from memplan._executor.paged import LooseHome, Paged, Place, Spent
from memplan._executor.partial_step import PartialStep, Update
from memplan._executor.weights import ChunkHome
from memplan._formats.plan import ChunkPlacement
from memplan._torch.internals import is_dense, version, view_of


class Mirror:
    """A dense tensor's copy in pinned memory."""

    def __init__(self, link: Link, like: torch.Tensor) -> None:
        self.host = link.host(like.nbytes)
        self.tensor = view_of(self.host.tensor().untyped_storage(), like.dtype, 0, like.shape, like.stride())

    def matches(self, tensor: torch.Tensor) -> bool:
        return (tensor.dtype, tensor.shape, tensor.stride()) == (
            self.tensor.dtype,
            self.tensor.shape,
            self.tensor.stride(),
        )

    def blank(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.tensor.shape, self.tensor.stride(), dtype=self.tensor.dtype, device=device)


def is_movable(value: object) -> bool:
    return type(value) is torch.Tensor and value.numel() > 1 and value.layout is torch.strided and is_dense(value)


@dataclasses.dataclass(eq=False)
class Member:
    parameter: torch.Tensor
    optimizer: torch.optim.Optimizer
    group: int
    mirrors: dict[str, Mirror] = dataclasses.field(default_factory=dict)  # by the state's keys, and these two
    visiting: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    mirrored_version: int = -1

    def has_gradient(self) -> bool:
        return self.parameter.grad is not None and not isinstance(self.parameter.grad, Spent)


_WEIGHT, _GRADIENT = " weight", " gradient"


class Chunk:
    def __init__(self, link: Link, members: list[Member], placement: ChunkPlacement, is_oversize: bool) -> None:
        self._link, self.members, self.is_oversize = link, members, is_oversize
        self.on_cpu, self._overlaps = placement.update != "gpu", placement.update == "cpu_overlapped"
        self.gradients_on_host = placement.gradients == "host" or self.on_cpu
        self.state_on_host = placement.state == "host" or self.on_cpu
        self._arriving: list[Transfer] = []
        self._overlapped: Future[list[Transfer]] | None = None

    def _mirror(self, member: Member, key: str, like: torch.Tensor) -> Mirror:
        if key not in member.mirrors or not member.mirrors[key].matches(like):
            member.mirrors[key] = Mirror(self._link, like)
        return member.mirrors[key]

    def send_gradients(self) -> list[Transfer]:
        """Each .grad becomes a paged tensor, which clipping and accumulation can go on using."""
        self.finish_overlapped()
        transfers = []
        for member in self.members:
            if is_movable(gradient := member.parameter.grad):
                assert gradient is not None
                host = self._mirror(member, _GRADIENT, gradient).host
                transfers.append(self._link.send(Span.of(gradient), host))
                member.parameter.grad = Paged.over(Place(LooseHome(self._link, host), 0, host.size), gradient)
        return transfers

    def _visit(self, member: Member, key: str) -> None:
        if key not in member.visiting:
            mirror = member.mirrors[key]
            member.visiting[key] = mirror.blank(self._link.device)
            self._arriving.append(self._link.fetch(mirror.host, Span.of(member.visiting[key])))

    def prefetch(self, with_gradients: bool) -> None:
        for member in self.members if not self.on_cpu else ():
            for key, value in member.optimizer.state.get(member.parameter, {}).items():
                if key in member.mirrors and value is member.mirrors[key].tensor:
                    self._visit(member, key)
            if with_gradients and isinstance(member.parameter.grad, Paged):
                self._visit(member, _GRADIENT)

    def drop_prefetched(self) -> None:
        self._arriving = []
        for member in self.members:
            member.visiting.clear()

    def adopt_state(self, member: Member, key: str, value: torch.Tensor) -> list[Transfer]:
        """Makes the optimizer's entry a copy of `value` on the host."""
        state = member.optimizer.state[member.parameter]
        if self.on_cpu:
            state[key] = self._link.copy_on_host(value)
            return []
        mirror = self._mirror(member, key, value)
        state[key] = mirror.tensor
        if value.device == self._link.device:
            return [self._link.send(Span.of(value), mirror.host)]
        self._link.fill(mirror.tensor, value)
        return []

    def update_on_gpu(self, members: list[Member], step: PartialStep) -> list[Transfer]:
        self.prefetch(with_gradients=True)
        for transfer in self._arriving:
            transfer.finish()
        leaving, updates = [], []
        with contextlib.ExitStack() as visits:
            for member in members:
                parameter, visiting = member.parameter, member.visiting
                weight = parameter.detach()
                if isinstance(parameter, Paged):
                    weight = parameter.within(*visits.enter_context(parameter.place.home.on_device(True)))
                    torch.autograd.graph.increment_version(parameter)
                gradient = visiting.get(_GRADIENT, parameter.grad)
                assert gradient is not None
                state = {
                    key: visiting.get(key, value) for key, value in member.optimizer.state.get(parameter, {}).items()
                }
                updates.append(Update(member.group, weight, gradient, state))
            step.run(updates)
        for member, update in zip(members, updates, strict=True):
            for key, value in update.state.items():
                if self.state_on_host and is_movable(value):
                    leaving += self.adopt_state(member, key, value)
                else:
                    member.optimizer.state[member.parameter][key] = value
            member.visiting.clear()
        self._arriving = []
        return leaving

    def leave_for_cpu(self, members: list[Member]) -> list[Transfer]:
        """Starts to send what their update needs."""
        leaving = self.send_gradients()
        for member in members:
            parameter = member.parameter
            if not isinstance(parameter, Paged) and member.mirrored_version != version(parameter):
                leaving.append(self._link.send(Span.of(parameter), self._mirror(member, _WEIGHT, parameter).host))
            torch.autograd.graph.increment_version(parameter)
            member.mirrored_version = version(parameter)
        return leaving

    def can_overlap(self, member: Member) -> bool:
        """Every use of a paged tensor goes through its home, which can wait."""
        return self._overlaps and isinstance(member.parameter, Paged) and isinstance(member.parameter.grad, Paged)

    def update_on_cpu(
        self, members: list[Member], step: PartialStep, sent: list[Transfer], thread: Executor
    ) -> Future[list[Transfer]]:
        """Its result is the copies that bring the weights back."""
        arrived, stream = [transfer.done for transfer in sent], self._link.current()
        gradients = [member.parameter.grad for member in members]

        def work() -> list[Transfer]:
            for event in filter(None, arrived):
                event.synchronize()
            return self._run_on_cpu(members, step, list(map(_on_cpu, members, gradients)), stream)

        return thread.submit(work)

    def overlap_update(self, members: list[Member], step: PartialStep, thread: Executor) -> None:
        """Starts an update that goes on after step() has returned."""
        updates = [_on_cpu(member, member.parameter.grad) for member in members]
        step.copy_settings()
        self._overlapped = thread.submit(self._run_on_cpu, members, step, updates, self._link.current())
        for member in members:
            for tensor in (member.parameter, member.parameter.grad):
                assert isinstance(tensor, Paged)
                tensor.place.home.update = self._overlapped

    def finish_overlapped(self) -> None:
        if self._overlapped:
            self._overlapped.result()

    def _run_on_cpu(
        self, members: list[Member], step: PartialStep, updates: list[Update], stream: int
    ) -> list[Transfer]:
        step.run(updates)
        returning = []
        for member in members:
            if isinstance(member.parameter, Paged) and isinstance(home := member.parameter.place.home, ChunkHome):
                home.forget_copy()
            else:
                returning.append(
                    self._link.fetch(member.mirrors[_WEIGHT].host, Span.of(member.parameter), [stream], at_once=True)
                )
        return returning


def _on_cpu(member: Member, gradient: torch.Tensor | None) -> Update:
    parameter, state = member.parameter, member.optimizer.state[member.parameter]
    assert gradient is not None
    state.update({key: value.cpu() for key, value in state.items() if isinstance(value, torch.Tensor)})
    return Update(
        member.group,
        parameter.on_host() if isinstance(parameter, Paged) else member.mirrors[_WEIGHT].tensor,
        gradient.on_host() if isinstance(gradient, Paged) else gradient.cpu(),
        state,
    )
