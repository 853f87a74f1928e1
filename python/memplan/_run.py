"""python -m memplan._run PLAN SCRIPT [ARGS...]: really trains, under the plan."""

from __future__ import annotations

import os
import sys
from typing import Any

from memplan._plan import Plan
from memplan._run_script import run_as_main
from memplan.errors import MemplanError, Unsupported


def start_cuda(plan: dict[str, Any] | None) -> None:
    """The limits are set when the script first uses CUDA, since it may yet choose its GPU."""
    if plan:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = plan["allocator"]
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import torch

    from memplan._executor.attach import limit_memory
    from memplan._executor.torch_internals import when_cuda_starts

    if not torch.cuda.is_available():
        raise Unsupported("this needs a GPU, and torch finds none. `memplan trace --plan` predicts the run without one")
    if plan:
        when_cuda_starts(lambda: limit_memory(plan, torch.device("cuda", torch.cuda.current_device())))


def run_planned(path: str | os.PathLike[str], argv: list[str]) -> None:
    plan = Plan.load(path).to_dict()
    start_cuda(plan)
    from memplan._executor.attach import attach
    from memplan._executor.executor import Executor

    attach(Executor(plan))
    run_as_main(argv)


def _main() -> None:
    try:
        run_planned(sys.argv[1], sys.argv[2:])
    except MemplanError as error:
        print(f"memplan: error: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    _main()
