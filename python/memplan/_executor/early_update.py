"""Guards the time between an update in the backward pass and the step() that it stands for.

Until then the script must not notice the update, nor change anything that it depended on.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from memplan._base.errors import Unsupported
from memplan._base.patching import Function
from memplan._executor.member import Member
from memplan._executor.paged import Paged, Place
from memplan._executor.partial_step import GroupSettings, settings_of
from memplan._executor.script_line import refusal, script_line
from memplan._executor.spent import Spent
from memplan._native import _tracer
from memplan._torch.internals import handles_of, in_backward, storage_id

_WEIGHT, _PART_OF_BUFFER, _STATE, _SETTING = range(4)
_NAMES = ("a weight", "a weight", "the optimizer's state", "a setting of the optimizer")
_all: weakref.WeakSet[EarlyUpdate] = weakref.WeakSet()


@dataclasses.dataclass
class _Applied:
    """A parameter as the update left it."""

    member: Member
    group: int | None
    storage: int
    gradient: Spent
    state: dict[str, Any]


class EarlyUpdate:
    def __init__(self) -> None:
        this = weakref.ref(self)

        def on_use(token: int, op: str, writes: bool) -> None:
            # The backward pass still reads the other weights in a flat buffer.
            if (alive := this()) and (writes or token != _PART_OF_BUFFER or not in_backward()):
                raise alive.error(f"{op} {'writes' if writes else 'reads'} {_NAMES[token]}")

        self._watch = _tracer.Watch(on_use)
        self._applied: dict[Member, _Applied] = {}
        self._places: list[Place] = []
        self._settings: list[GroupSettings] = []
        self._line = ""
        self.was_reported = False
        _all.add(self)

    @property
    def is_pending(self) -> bool:
        return bool(self._applied)

    def arm(self) -> None:
        """Call it on the script's thread, before the backward pass."""
        self._watch.arm()

    def error(self, what: str) -> Unsupported:
        self.was_reported = True
        return refusal(
            f"{what} before step(), but the plan has updated the model already, during the backward pass at "
            f"{self._line}. In the traced steps, step() came straight after each backward(): plan again with enough "
            "--steps to include this"
        )

    def _refuse(self, use: str) -> None:
        raise self.error(f"{use} uses a weight or the optimizer's state")

    def note(self, optimizer: Optimizer, members: list[Member]) -> None:
        """Frees their gradients, and guards the rest."""
        if not self._applied:
            self._line, self._settings = script_line(), [settings_of(group) for group in optimizer.param_groups]
            for value in (value for group in self._settings for value in group.values()):
                for each in value if isinstance(value, tuple | list) else [value]:
                    self._guard(each, _SETTING)
        for member in members:
            parameter, state = member.parameter, dict(optimizer.state.get(member.parameter, {}))
            parameter.grad = spent = Spent.of(parameter)
            self._applied[member] = _Applied(member, member.group, storage_id(parameter), spent, state)
            is_part = not isinstance(parameter, Paged) and parameter.untyped_storage().nbytes() > parameter.nbytes
            self._guard(parameter, _PART_OF_BUFFER if is_part else _WEIGHT)
            for value in state.values():
                self._guard(value, _STATE)

    def _guard(self, value: object, token: int) -> None:
        if isinstance(value, Paged):
            value.place.refuse = self._refuse
            self._places.append(value.place)
        elif isinstance(value, torch.Tensor):
            self._watch.add(handles_of([value])[0], token, token != _SETTING)

    def has_applied(self, member: Member) -> bool:
        return member in self._applied

    def covers(self, storages: set[int]) -> bool:
        return any(each.storage in storages for each in self._applied.values())

    def find_change(self, optimizer: Optimizer) -> str | None:
        """What the script has replaced since the update. Assignments run no op, so only a comparison shows them."""
        now = [settings_of(group) for group in optimizer.param_groups] if self._applied else []
        for before, after in {(each.group, each.member.group) for each in self._applied.values()}:
            if before is None or after is None or self._settings[before] != now[after]:
                return "the optimizer's settings changed"
        for each in self._applied.values():
            parameter = each.member.parameter
            state = optimizer.state.get(parameter, {})
            if parameter.grad is not each.gradient:
                return "a gradient was cleared or replaced"
            if storage_id(parameter) != each.storage:
                return "a weight's .data was replaced"
            if state.keys() != each.state.keys() or any(state[key] is not each.state[key] for key in state):
                return "the optimizer's state was replaced"
        return None

    def end(self) -> None:
        self._watch.clear()
        self._watch.close()
        for place in self._places:
            place.refuse = None
        for each in self._applied.values():
            each.gradient.contents.can_be_zeroed = True
        self._applied, self._places = {}, []


def refuse_early_state(_: object, state: Mapping[str, Any], *__: object) -> None:
    """A state_dict hook. Serializers may read memory without running an op, which no watch would see."""
    for early in _all:
        if early.is_pending and early.covers({storage_id(v) for v in state.values() if type(v) is torch.Tensor}):
            raise early.error("state_dict() is called")


def explain_stale_graph(backward: Function, *args: Any, **kwargs: Any) -> None:
    """Goes around backward(). Autograd's own error for a graph that saved an updated weight would blame the script."""
    pending = next((early for early in _all if early.is_pending), None)
    try:
        backward(*args, **kwargs)
    except RuntimeError as error:
        if pending and "modified by an inplace operation" in str(error):
            raise pending.error("another backward pass needs a weight") from error
        raise
