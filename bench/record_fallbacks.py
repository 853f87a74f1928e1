"""Records which workspaces cuDNN falls back to when memory is short: python bench/record_fallbacks.py [SEED] > OUT

Each line is one convolution pass: the workspaces that it asked for in vain, and the one that it then ran with.
The last is null if the convolution failed.
"""

from __future__ import annotations

import itertools
import json
import sys
import time
from random import Random
from typing import Any

import torch
from op_cases import FAMILIES
from torch.utils._python_dispatch import TorchDispatchMode

SECONDS = 50
SEGMENT = 20 << 20
aten = torch.ops.aten


def history(call: Any) -> tuple[list[tuple[str, int]], bool]:
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        call()
        failed = False
    except RuntimeError:
        failed = True
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    return [(event["action"], event["size"]) for event in events if event["action"] in ("alloc", "oom")], failed


def starve(call: Any) -> dict[str, Any] | None:
    """Runs the call again, with room for all but its last allocation."""
    sizes = [size for _, size in history(call)[0]]
    if len(sizes) < 2 or sizes[-1] < 2 * SEGMENT:
        return None
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + sum(sizes[:-1]) + SEGMENT + (2 << 20) * len(sizes)
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    events, failed = history(call)
    torch.cuda.set_per_process_memory_fraction(1.0)
    events = events[len(sizes) - 1 :]
    used = None if failed else sum(size for action, size in events if action == "alloc")
    return {"refused": [size for action, size in events if action == "oom"], "used": used, "others": sizes[:-1]}


class Starving(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        passes = {}
        if op is aten.convolution.default:
            passes = {"forward": args}
        elif op is aten.convolution_backward.default:
            passes = {"input": (*args[:-1], [True, False, False]), "weight": (*args[:-1], [False, True, False])}
        for name, arguments in passes.items():
            if row := starve(lambda arguments=arguments: op(*arguments)):
                operands = [f"{a.dtype} {list(a.shape)} {list(a.stride())}" for a in args[:3] if a is not None]
                print(json.dumps({"pass": name, "operands": operands, **row}), flush=True)
        return op(*args, **kwargs or {})


if __name__ == "__main__":
    deadline = time.monotonic() + SECONDS
    with Starving():
        for seed in itertools.count(int(sys.argv[1]) if len(sys.argv) > 1 else 0):
            if time.monotonic() > deadline:
                break
            FAMILIES["convolution"](Random(f"fallback {seed}"))
