"""Updates the model chunk by chunk: during the backward pass, or when the script calls step()."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from memplan._executor.chunk import Chunk
from memplan._executor.cpu_update import CpuUpdate, CpuUpdater, is_used_in_place
from memplan._executor.early_update import EarlyUpdate
from memplan._executor.link import Link, Transfer
from memplan._executor.member import Member, held_entries
from memplan._executor.optimizers import can_fuse, is_torchs
from memplan._executor.paged import Paged
from memplan._executor.partial_step import PartialStep
from memplan._executor.saved_state import StateLoad, bring_back_state, export_quantised_state, order_new_state
from memplan._executor.script_line import warn
from memplan._executor.spent import Contents, Spent, gradient_is_gone
from memplan._torch.internals import has_step_hooks, is_dense, run_first, run_last, runs_alone, unobserved


def _on_gradient(owner: weakref.ref[Updates], number: int, _: torch.Tensor) -> None:
    """The owner is held weakly: the garbage collector cannot free a cycle that goes through a tensor's hooks."""
    if updates := owner():
        updates.take_gradient(number)


def _remove_all(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


class Updates:
    """For one optimizer, whose own step() then updates the parameters that are in no chunk.

    A *round* is the work for one step(): from its first gradient to the end of that call.
    """

    def __init__(
        self, link: Link, optimizer: Optimizer, in_backward: bool, fuse: bool, on_step: Callable[[], None]
    ) -> None:
        self._link, self._in_backward, self._on_step = link, in_backward, on_step
        # An optimizer that the script replaces is freed, with its state and the hooks on the gradients.
        self._weak_optimizer = weakref.ref(optimizer)
        self._fuse = fuse and can_fuse(optimizer)
        self.count = 0  # of chunks updated so far
        self.parameter_ids: set[int] = set()
        self._chunks: list[Chunk] = []  # in the order in which their gradients are expected
        self._members: list[tuple[Chunk, Member]] = []
        self._gradient_hooks: list[RemovableHandle] = []  # one for each member
        weakref.finalize(optimizer, _remove_all, self._gradient_hooks).atexit = False
        self._early, self._cpu = EarlyUpdate(), CpuUpdater(link)
        self._has_new_state = False
        self._load: StateLoad | None = None
        # For each member whose last update on the CPU worked in place: the keys of its state.
        self._settled_keys: dict[Member, set[str] | None] = {}
        self._overlapped: dict[Chunk, CpuUpdate] = {}

        # This round:
        self._has_begun = False
        self._old_states = 0  # entries of the optimizer's state before the first update
        self._done: list[Chunk] = []
        self._postponed: set[Chunk] = set()  # from the backward pass to step()
        self._ready: set[Member] = set()
        self._hooked: tuple[Chunk, Member] | None = None  # the latest gradient, if it has other hooks
        self._leaving: list[Transfer] = []
        self._leaving_is_large = False
        self._on_cpu: list[CpuUpdate] = []
        self._to_overlap: list[tuple[Chunk, list[Member]]] = []
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []

        self._before = optimizer.register_step_pre_hook(self._before_step)
        self._after = optimizer.register_step_post_hook(self._after_step)
        self._hooks = [
            self._before,
            self._after,
            optimizer.register_state_dict_pre_hook(lambda _: self._settle("state_dict()"), prepend=True),
            optimizer.register_state_dict_post_hook(export_quantised_state, prepend=True),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
        ]

    @property
    def _optimizer(self) -> Optimizer:
        optimizer = self._weak_optimizer()
        assert optimizer is not None
        return optimizer

    def is_for(self, optimizer: Optimizer) -> bool:
        return self._weak_optimizer() is optimizer

    def add(self, chunk: Chunk) -> None:
        self._chunks.insert(0, chunk)
        for member in chunk.members:
            hook = functools.partial(_on_gradient, weakref.ref(self), len(self._members))
            self._members.append((chunk, member))
            self._gradient_hooks.append(member.parameter.register_post_accumulate_grad_hook(hook))
            self.parameter_ids.add(id(member.parameter))
        self._has_new_state = True

    def prepare(self, shared: set[int]) -> None:
        """Call it before each forward pass, with the ids of the parameters that are in several optimizers."""
        run_last(self._before)  # a later hook could replace the closure that holds the update
        self._hooked = None
        for _, member in self._members:
            member.is_shared = id(member.parameter) in shared
            member.look_for_gradient_aliases()
        if self._has_new_state and not self._early.is_pending:
            self._has_new_state = False
            with unobserved():
                for chunk in self._chunks:
                    chunk.send_state(self._optimizer)
        if self._in_backward:
            self._early.arm()
        if any(chunk.on_cpu for chunk in self._chunks):
            self._cpu.arm()
        self._has_begun = bool(self._done)

    def _find_groups(self) -> None:
        groups = enumerate(self._optimizer.param_groups)
        places = {id(p): (number, i) for number, group in groups for i, p in enumerate(group["params"])}
        for _, member in self._members:
            member.group, member.position = places.get(id(member.parameter), (None, 0))

    def take_gradient(self, number: int) -> None:
        if self._weak_optimizer() is None:
            return
        chunk, member = self._members[number]
        if self._hooked != (chunk, member):
            self._take_hooked()
        if runs_alone(self._gradient_hooks[number]):
            self._take(chunk, member)
        else:
            # Other hooks may be still to come, and may keep an alias. Both are settled by the next gradient.
            self._ready.discard(member)
            self._hooked = chunk, member

    def _take_hooked(self) -> None:
        hooked, self._hooked = self._hooked, None
        if hooked:
            hooked[1].look_for_gradient_aliases()
            self._take(*hooked)

    def _take(self, chunk: Chunk, member: Member) -> None:
        if chunk in self._done:
            raise self._early.error("another backward pass reaches a weight")
        if not self._has_begun:
            self._has_begun = True
            self._find_groups()
            if self._in_backward:
                with unobserved():
                    self._prefetch_from(0, with_gradients=False)
        member.realize_gradient()
        self._ready.add(member)
        if all(each in self._ready and each.has_gradient() for each in chunk.members if each.parameter.requires_grad):
            with unobserved():
                self._take_chunk(chunk)

    def _take_chunk(self, chunk: Chunk) -> None:
        self._ready.difference_update(chunk.members)
        if self._in_backward and not self._must_wait_for_step(chunk):
            self._early.note(self._optimizer, self._update(chunk))
            return
        # A chunk that waits against the plan has no room on the device for its gradients.
        sends = chunk.gradients_on_host or self._in_backward
        self._finish_leaving(sends)
        if sends:
            self._finish_overlapped(chunk)
            self._leave(chunk, chunk.send_gradients())

    def _must_wait_for_step(self, chunk: Chunk) -> bool:
        """Whether anything but this optimizer's update may still want the gradients, or the old weights."""
        is_wanted = any(member.is_shared or member.gradient_is_held() for member in chunk.members)
        # A frozen weight that still has a gradient is updated too, and nothing shows when the backward pass is past it.
        updates_frozen = any(not each.parameter.requires_grad and each.has_gradient() for each in chunk.members)
        if is_wanted or updates_frozen or has_step_hooks(self._optimizer):
            self._postponed.add(chunk)
        return chunk in self._postponed

    def _finish_leaving(self, needs_room: bool) -> None:
        if needs_room or self._leaving_is_large:
            for transfer in self._leaving:
                transfer.finish()
            self._leaving = []

    def _leave(self, chunk: Chunk, transfers: list[Transfer]) -> None:
        if transfers:
            self._leaving += transfers
            self._leaving_is_large = chunk.is_oversize

    def _prefetch_from(self, position: int, with_gradients: bool) -> None:
        """One chunk's state comes in while the last one's goes out. A very large one waits until it is next."""
        for distance, chunk in enumerate(self._chunks[position:]):
            if (chunk.state_on_host or chunk.gradients_on_host) and not chunk.on_cpu and chunk not in self._done:
                if distance == 0 or not chunk.is_oversize:
                    chunk.prefetch(self._optimizer, chunk.members, with_gradients)
                return

    def _update(self, chunk: Chunk) -> list[Member]:
        members = [member for member in chunk.members if member.group is not None and member.has_gradient()]
        if not members:
            chunk.drop_prefetched()
            return []
        if not self._done:
            self._old_states = len(self._optimizer.state)
        self._done.append(chunk)
        self.count += 1
        self._finish_leaving(chunk.state_on_host or chunk.gradients_on_host or chunk in self._postponed)
        self._finish_overlapped(chunk)
        for member in members:
            member.realize_gradient()
        if chunk.on_cpu and is_torchs(self._optimizer) and all(map(self._can_leave, members)):
            leaving = self._update_on_cpu(chunk, members)
        else:
            leaving = chunk.update_on_gpu(self._optimizer, members, self._step())
        self._leave(chunk, leaving)
        self._prefetch_from(self._chunks.index(chunk) + 1, with_gradients=not self._in_backward)
        return members

    def _step(self) -> PartialStep:
        return PartialStep(self._optimizer, self._fuse)

    def _can_leave(self, member: Member) -> bool:
        """What the script holds on the device is updated there, so that it sees the result."""
        state = self._optimizer.state.get(member.parameter, {})
        if any(isinstance(each, Paged) and not each.own_host() for each in (member.parameter.grad, *state.values())):
            return False
        return is_dense(member.parameter) and not member.gradient_is_held() and not held_entries(state)

    def _can_overlap(self, member: Member) -> bool:
        """Uses of paged tensors can wait for an update. A look into the state's dictionary cannot."""
        is_paged = isinstance(member.parameter, Paged) and isinstance(member.parameter.grad, Paged)
        state = self._optimizer.state.get(member.parameter, {})
        # An entry that the script has replaced is copied for the thread, so a later write to it would be lost.
        return is_paged and self._settled_keys.get(member) == set(state) and all(map(is_used_in_place, state.values()))

    def _update_on_cpu(self, chunk: Chunk, members: list[Member]) -> list[Transfer]:
        leaving = chunk.send_gradients()
        for member in members:
            leaving += self._cpu.send_weight(member)
        if later := [member for member in members if chunk.overlaps and self._can_overlap(member)]:
            self._to_overlap.append((chunk, later))
        if now := [member for member in members if member not in later]:
            self._on_cpu.append(CpuUpdate(self._cpu, self._optimizer, now, self._step()))
            self._on_cpu[-1].start(leaving)
        return leaving

    def _finish_on_cpu(self, update: CpuUpdate) -> None:
        self._settled_keys.update(update.finish())

    def _finish_overlapped(self, chunk: Chunk) -> None:
        if update := self._overlapped.pop(chunk, None):
            self._finish_on_cpu(update)

    def _end_round(self) -> None:
        self._finish_leaving(True)
        while self._on_cpu:
            self._finish_on_cpu(self._on_cpu.pop(0))
        # Gradients come in the opposite order to that in which the forward pass needs the weights.
        while self._to_overlap:
            chunk, members = self._to_overlap.pop()
            self._overlapped[chunk] = CpuUpdate(self._cpu, self._optimizer, members, self._step())
            self._overlapped[chunk].start_overlapped()
        for chunk in self._chunks:
            chunk.drop_prefetched()
        self._chunks = list(dict.fromkeys([*self._done, *self._chunks]))
        self._has_begun, self._done, self._ready, self._hooked, self._postponed = False, [], set(), None, set()

    def _check_step(self) -> None:
        """Raises if what the backward pass has applied is not what this step() would."""
        if change := self._early.find_change(self._optimizer):
            raise self._early.error(change)
        for chunk, member in self._members:
            is_gone = isinstance(member.parameter.grad, Spent) and not member.has_gradient()
            if is_gone and member.group is not None and not self._early.has_applied(member):
                raise gradient_is_gone("step()")
            if chunk in self._done and member.group is not None and member.has_gradient():
                raise self._early.error("a parameter got a gradient, or joined the optimizer,")

    def _update_the_rest(self) -> None:
        self._find_groups()
        if self._hooked:
            self._hooked[1].look_for_gradient_aliases()
        self._check_step()
        self._early.end()
        if not self._done:
            self._old_states = len(self._optimizer.state)
        with unobserved():
            frees: list[Member] = []
            for chunk in [chunk for chunk in self._chunks if chunk not in self._done]:
                can_free = self._in_backward and not self._must_wait_for_step(chunk)
                updated = self._update(chunk)
                frees += updated if can_free else []
            self._end_round()
            for member in frees:
                member.parameter.grad = Spent.of(member.parameter, Contents(can_be_zeroed=True))
        # The optimizer's own step() skips the parameters that have no gradient.
        parameters = [member.parameter for _, member in self._members]
        self._hidden = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
        for parameter in parameters:
            parameter.grad = None
        run_first(self._after)

    def _before_step(
        self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The update goes into the closure, which the optimizer calls after all the script's hooks."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")

        def closure_then_update() -> Any:
            loss = None if closure is None else closure()
            self._update_the_rest()
            return loss

        return args[:1], kwargs | {"closure": closure_then_update}

    def _after_step(self, *_: object) -> None:
        for parameter, gradient in self._hidden:
            parameter.grad = gradient
        self._hidden = []
        if len(self._optimizer.state) > self._old_states:
            order_new_state(self._optimizer, self._old_states)
        self._on_step()

    def _settle(self, use: str) -> None:
        """Makes the state on the host current."""
        if self._early.is_pending:
            raise self._early.error(f"the optimizer's {use} is called")
        with unobserved():
            for chunk in self._chunks:
                self._finish_overlapped(chunk)
        self._link.synchronize()

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        self._settle("load_state_dict()")
        self._load = StateLoad(optimizer, self._chunks, saved)
        return self._load.rest

    def _after_load(self, optimizer: Optimizer) -> None:
        load, self._load, self._has_new_state = self._load, None, True
        if load:
            with unobserved():
                load.finish(optimizer)

    def remove(self) -> None:
        """Brings everything back to the GPU."""
        is_unstepped = self._early.is_pending and not self._early.was_reported and not sys.exc_info()[0]
        self._early.end()
        with unobserved():
            self._end_round()
            self._settle("")
            _remove_all(self._hooks + self._gradient_hooks)
            self._cpu.close()
            if (optimizer := self._weak_optimizer()) is None:
                return
            self._find_groups()
            for _, member in self._members:
                member.realize_gradient()
                if isinstance(member.parameter.grad, Paged):
                    member.parameter.grad = member.parameter.grad.bring_back()
                is_fused = member.group is not None and optimizer.param_groups[member.group].get("fused")
                bring_back_state(optimizer, member.parameter, bool(is_fused))
        if is_unstepped:
            warn(
                "the last backward pass was not followed by step(), but the plan has applied its "
                "update. Call step(), or remove the plan before that backward pass"
            )
