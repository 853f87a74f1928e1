"""A planner that is not memplan's: HiGHS picks the blocks to recompute, and memplan checks and runs its choice.

It needs SciPy, which brings HiGHS.
"""

from __future__ import annotations

import memplan
import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

BUDGET = 300 << 20
WIDTHS = (2048, 256, 1024, 512, 2048, 256, 1024, 512)

device = "cuda" if torch.cuda.is_available() else "cpu"
layers = (nn.TransformerEncoderLayer(64, 2, width, dropout=0.0, activation="gelu") for width in WIDTHS)
model = nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters())


def step() -> torch.Tensor:
    loss = model(torch.randn(64, 64, 64, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def choose(report: memplan.Report) -> dict[str, str]:
    """The least time spent recomputing that sheds enough bytes."""
    modules = report.estimates().modules
    blocks = {name: modules[name] for name in (f"Sequential.{index}" for index in range(len(WIDTHS)))}
    saved = np.array([block.saved_bytes for block in blocks.values()], dtype=float)
    seconds = np.array([block.forward_seconds for block in blocks.values()])
    # A recomputed block still takes its memory for a while, and the allocator works in pages.
    excess = report.peak_allocated + saved.max() + (40 << 20) - BUDGET
    enough = LinearConstraint(saved / saved.max(), lb=excess / saved.max())
    picks = milp(seconds / seconds.max(), constraints=enough, integrality=1, bounds=Bounds(0, 1)).x
    return {name: "recompute" if pick > 0.5 else "keep" for name, pick in zip(blocks, picks, strict=True)}


if __name__ == "__main__":
    choices = choose(memplan.trace(model, optimizer, step, gpu="h100", steps=2))
    plan = memplan.plan(model, optimizer, step, gpu="h100", budget=BUDGET, steps=2, choices=choices)
    print(choices, plan, sep="\n")
    with plan.apply(model, optimizer):
        print(f"loss {step().item():.3f}")
