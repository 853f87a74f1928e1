"""Reads the options that every trace depends on, so that a bad one fails before any work starts."""

from __future__ import annotations

import os
from typing import cast, get_args

from memplan._base.allocator_settings import allocator_from
from memplan._base.errors import BadInput
from memplan._base.sizes import parse_size
from memplan._formats.job import Routing, Settings
from memplan._gpus.catalog import choose_gpu
from memplan._native import _core

DEFAULT_STEPS = 10


def parse_steps(steps: str | int) -> int:
    if not (str(steps).isdecimal() and len(str(steps)) < 10 and int(steps) > 0):
        raise BadInput(f"steps is {steps!r}: give a whole number above 0, or 'all'")
    return int(steps)


def parse_settings(
    gpu: str | None,
    budget: str | int | None = None,
    allocator: str | None = None,
    steps: str | int = "all",
    routing: str = "balanced",
    eager: bool = False,
) -> Settings:
    profile, assumptions = choose_gpu(gpu)
    _core.check_allocator(allocator_from(os.environ) if allocator is None else allocator)
    if routing not in get_args(Routing):
        raise BadInput(f"routing is {routing!r}: choose 'balanced' or 'worst'")
    return Settings(
        gpu=profile,
        budget=None if budget is None else parse_size(budget, profile.total_memory),
        allocator=allocator,
        steps=None if steps == "all" else parse_steps(steps),
        routing=cast(Routing, routing),
        eager=eager,
        assumptions=assumptions,
    )
