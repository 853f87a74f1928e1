"""Starts a process that really trains under a plan. It imports torch late, once the environment is set."""

from __future__ import annotations

import os
from pathlib import Path

from memplan._base.allocator_settings import ARENA
from memplan._base.errors import Unsupported
from memplan._base.scripts import run_as_main
from memplan._formats import codec
from memplan._formats.plan import PlanData


def start_cuda(plan: PlanData | None) -> None:
    """Checks that there is a GPU. The plan's cap waits until the script uses CUDA, since it may yet choose its GPU."""
    if plan:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "" if plan.allocator == ARENA else plan.allocator
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import torch

    from memplan._executor.attach import limit_memory
    from memplan._torch.allocators import set_allocator
    from memplan._torch.internals import when_cuda_starts

    if not torch.cuda.is_available():
        raise Unsupported("this needs a GPU, and torch finds none. `memplan trace --plan` predicts the run without one")
    # CUDA starts inside a rank's set_device(), before its own GPU is the current one.
    rank = os.environ.get("LOCAL_RANK") if plan and plan.world_size > 1 else None

    def own_device() -> torch.device:
        return torch.device("cuda", int(rank) % torch.cuda.device_count() if rank else torch.cuda.current_device())

    if plan:
        if plan.allocator == ARENA:
            set_allocator(ARENA)
        when_cuda_starts(lambda: limit_memory(plan, own_device()))


def run_planned(path: Path, argv: list[str]) -> None:
    plan = codec.load(path, PlanData)
    start_cuda(plan)
    from memplan._executor.attach import attach
    from memplan._executor.executor import Executor

    attach(Executor(plan))
    run_as_main(argv)
