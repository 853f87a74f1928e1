"""Estimates for other planners."""

import subprocess
import sys
from pathlib import Path

import memplan
import pytest
import torch
from torch import nn


class Reordered(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = (
            nn.Linear(1024, 256, bias=False),
            nn.Sequential(nn.Linear(256, 1024, bias=False), nn.GELU()),
        )

    def forward(self, x):
        return self.down(self.up(x))


def job():
    model = Reordered()
    return model, torch.optim.AdamW(model.parameters()), lambda: model(torch.ones(512, 256, device="cuda")).sum()


def test_modules_and_ops_are_priced():
    report = memplan.trace(*job(), gpu="h100", steps=2)
    found, product = report.estimates(), 2 * 512 * 256 * 1024
    assert found.parameter_order == [("up.0.weight", 1 << 20), ("down.weight", 1 << 20)]
    assert found.modules["Reordered.up"].saved_bytes == 2 * 512 * 1024 * 4
    assert found.modules["Reordered.down"].flops == 3 * product
    assert found.modules["Reordered"].parameter_bytes == found.update.temporary_bytes == 2 << 20
    assert [op.flops for op in found.ops if op.op == "aten::mm"] == [product] * 5
    assert sum(op.seconds for op in found.ops if op.module) == pytest.approx(found.modules["Reordered"].seconds)
    with pytest.raises(memplan.BadInput, match="2 whole ones"):
        report.estimates(3)


def test_a_16_bit_product_with_an_odd_size_is_priced_as_slower():
    def seconds(width):
        model = nn.Linear(1024, width, bias=False, dtype=torch.bfloat16)

        def step():
            return model(torch.ones(4096, 1024, dtype=torch.bfloat16, device="cuda")).square().sum()

        report = memplan.trace(model, torch.optim.SGD(model.parameters()), step, gpu="h100", steps=2)
        return sum(op.seconds for op in report.estimates().ops if op.op == "aten::mm")

    assert seconds(8191) > 3 * seconds(8192)


@pytest.mark.parametrize(
    ("choices", "budget", "error", "reason"),
    [
        ({"up": "recompute"}, None, memplan.BadInput, "Reordered.up"),
        ({"Reordered.up": "drop"}, None, memplan.BadInput, "'offload'"),
        ({"Reordered.up": "offload"}, "30MiB", memplan.DoesNotFit, "These choices need"),
    ],
)
def test_unsound_choices_are_refused(choices, budget, error, reason):
    with pytest.raises(error, match=reason):
        memplan.plan(*job(), gpu="h100", steps=2, budget=budget, choices=choices)


def test_an_outside_planner_s_choice_is_run():
    example = Path(__file__).parents[2] / "examples/outside_planner.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    assert all(word in output for word in ("'recompute'", "'keep'", "FITS", "loss 1."))
