"""What a trace and a prediction depend on, checked before any work starts."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

from memplan import _core
from memplan._gpu_profile import GpuProfile
from memplan._gpus import choose_gpu
from memplan._sizes import parse_size
from memplan.errors import BadInput

DEFAULT_STEPS = 10
# The first one that is set wins.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def allocator_from(environment: Mapping[str, str]) -> str:
    return next((environment[name] for name in _ALLOCATOR_VARIABLES if name in environment), "")


@dataclasses.dataclass(frozen=True)
class Settings:
    gpu: GpuProfile
    budget: int | None
    allocator: str | None  # None: whatever the traced program's environment says
    steps: int | None  # None: all
    routing: str
    assumptions: list[str]

    @staticmethod
    def parse(
        gpu: str | None, budget: str | int | None, allocator: str | None, steps: str | int, routing: str
    ) -> Settings:
        profile, assumptions = choose_gpu(gpu)
        _core.check_allocator(allocator_from(os.environ) if allocator is None else allocator)
        if steps != "all" and not (str(steps).isdecimal() and len(str(steps)) < 10 and int(steps) > 0):
            raise BadInput(f"steps is {steps!r}: give a whole number above 0, or 'all'")
        if routing not in ("balanced", "worst"):
            raise BadInput(f"routing is {routing!r}: choose 'balanced' or 'worst'")
        return Settings(
            gpu=profile,
            budget=None if budget is None else parse_size(budget, profile.total_memory),
            allocator=allocator,
            steps=None if steps == "all" else int(steps),
            routing=routing,
            assumptions=assumptions,
        )
