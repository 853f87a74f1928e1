"""Tells a plan about the optimizers that the script makes after the plan was applied."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Protocol

from torch.optim import Optimizer

from memplan._base.patching import Function
from memplan._executor.shared_hooks import SharedHooks
from memplan._torch.patches import intercept_new_optimizers


class Follower(Protocol):
    def watch(self, optimizer: Optimizer) -> None: ...


def follow_new_optimizers(follower: Follower) -> Callable[[], None]:
    """Returns what ends it. Otherwise a replaced optimizer would go on updating in the backward pass."""
    _hooks.join(follower)
    weak = weakref.ref(follower)
    return lambda: _hooks.leave(alive) if (alive := weak()) else None


def _initialize(initialize: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
    initialize(optimizer, *args, **kwargs)
    for follower in _hooks.members:
        follower.watch(optimizer)


_hooks = SharedHooks[Follower](lambda: [intercept_new_optimizers(_initialize)])
