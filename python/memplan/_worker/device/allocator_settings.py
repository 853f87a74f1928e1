"""The allocator's settings as torch would have them: it reads their variable once, when it starts CUDA."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from memplan._base.allocator_settings import ARENA, allocator_from
from memplan._base.errors import Unsupported
from memplan._base.patching import Function, wrap
from memplan._native import _tracer
from memplan._worker.device.cuda_memory import has_made_pools


class AllocatorSettings:
    def __init__(self, given: str | None, on_change: Callable[[], None]) -> None:
        """Settings that are `given` overrule the script's. `on_change` hears of those that it sets by a call."""
        self._given, self._on_change = given, on_change
        self._at_start = allocator_from(os.environ)
        self._read: str | None = None
        self._has_started = False
        wrap(os, "putenv")(self._before_change)
        wrap(os, "unsetenv")(self._before_change)
        wrap(torch.cuda, "_get_device_properties")(self._start)
        wrap(torch.cuda, "init")(self._start)
        wrap(torch.cuda, "set_device")(self._start)

    def _start(self, call: Function, *args: Any, **kwargs: Any) -> Any:
        self._has_started = True
        return call(*args, **kwargs)

    def _before_change(self, change: Function, *args: Any) -> None:
        if self._read is None and (self._has_started or _tracer.position() > 0):
            self._read = allocator_from(os.environ)
        change(*args)

    def set(self, settings: str) -> None:
        if settings != ARENA:
            os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
        self._read = settings
        _tracer.assume("The allocator settings that the script set last are taken to hold from its start.")
        self._on_change()

    def current(self) -> str:
        return next((each for each in (self._given, self._read) if each is not None), allocator_from(os.environ))

    def assumptions(self) -> list[str]:
        if self._given is not None:
            return []
        if allocator_from(os.environ) != self.current():
            return ["The script sets the allocator's variable after CUDA has started, so torch ignores it."]
        if "cudaMallocAsync" in self.current() and "cudaMallocAsync" not in self._at_start:
            return ["The script is taken to choose the allocator's backend before it imports torch, as it must."]
        return []


def obstacle_to_arena() -> Unsupported | None:
    """What the script has used that torch offers only with its own allocator."""
    if has_made_pools():
        return Unsupported("memplan's arena has no pools, which CUDA graphs and MemPool need: use another allocator")
    if torch.backends.cudnn.benchmark:
        return Unsupported("cudnn.benchmark does not work in memplan's arena: turn it off, or use another allocator")
    return None
