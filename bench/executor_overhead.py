"""The host's time for each measure, on layers so small that their kernels take none.

python bench/executor_overhead.py [DEVICE]
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any

import memplan
import torch
from memplan._executor.structure import signature_of
from memplan._formats.plan import PlanData
from msgspec import to_builtins
from torch import nn

BLOCKS, LAYERS, WIDTH = 12, 8, 256
IN_PLACE = {"weights": "gpu", "gradients": "gpu", "state": "gpu", "update": "gpu"}
# The placement of each chunk, and whether it is updated in the backward pass.
MEASURES: dict[str, tuple[dict[str, str], bool]] = {
    "update in step()": (IN_PLACE, False),
    "update in backward": (IN_PLACE, True),
    "and state on the host": (IN_PLACE | {"state": "host"}, True),
    "or weights on the host": (IN_PLACE | {"weights": "host"}, True),
}


def plan_for(model: nn.Module, placement: dict[str, str], in_backward: bool) -> memplan.Plan:
    chunks = [
        placement | {"parameters": [f"M.{block}.{layer}.weight" for layer in range(LAYERS)]} for block in range(BLOCKS)
    ]
    state = {"update_in_backward": in_backward, "fused": True, "chunk_bytes": 4 * LAYERS * WIDTH**2, "chunks": chunks}
    models = [{"name": "M", "signature": signature_of(model)}]
    fields: dict[str, Any] = to_builtins(PlanData.blank())
    return memplan.Plan(fields | {"gpu": "h100-80gb", "models": models, "state": state | {"slots": 3, "prefetch": 1}})


def seconds_per_step(device: str, measure: tuple[dict[str, str], bool] | None) -> float:
    """The time of this thread and autograd's, which leaves out the threads that stand for a GPU's copies."""
    with torch.device(device):
        blocks = (nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))) for _ in range(BLOCKS))
        model, x = nn.Sequential(*blocks), torch.ones(2, 1, WIDTH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    applied = measure and plan_for(model, *measure).apply(model, optimizer)
    clock, times = time.thread_time if device == "cpu" else time.perf_counter, []
    for _ in range(20):
        start = clock()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(clock() - start)
    if applied:
        applied.remove()
    return statistics.median(times[3:])


def main(device: str = "cpu") -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    plain = seconds_per_step(device, None)
    print(f"with no plan: {plain / BLOCKS / LAYERS * 1e6:.0f} microseconds for each weight")
    for name, measure in MEASURES.items():
        seconds = seconds_per_step(device, measure)
        print(f"{name}: {(seconds - plain) / BLOCKS / LAYERS * 1e6:+.0f}, which is {seconds / plain:.2f} times")


if __name__ == "__main__":
    main(*sys.argv[1:])
