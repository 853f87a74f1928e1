"""Micro-batches change batch statistics and random draws, and nothing else."""

import copy

import memplan
import pytest
import torch
from memplan import BadInput, DoesNotFit
from memplan._executor.fallbacks.micro_batches import batch_of
from planned import Model, assert_same, plan_for, train
from torch import nn


def test_independent_rows_train_as_before(torch_device):
    def run(planned):
        torch.manual_seed(0)
        model = Model().to(torch_device).eval()
        optimizer = torch.optim.SGD(model.parameters())
        if planned:
            paged = [("host", "host", "host", "gpu")]
            plan_for(model, 4, paged, batches=["M.blocks.0", "M.blocks.2"], update_in_backward=True).apply(
                model, optimizer
            )
        return train(model, optimizer)

    assert_same(run(True), run(False), 1e-4)


def test_batch_norm_sees_each_micro_batch_once(torch_device):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())).to(torch_device)
    by_hand, rows = copy.deepcopy(model), torch.randn(5, 4, device=torch_device)
    torch.cat([by_hand(part) for part in (rows[:3], rows[3:])]).square().sum().backward()
    with plan_for(model, batches=["M.0"]).apply(model):
        model(rows).square().sum().backward()
    assert_same(*([dict(each.state_dict()), [p.grad for p in each.parameters()]] for each in (model, by_hand)), 1e-5)


def test_a_call_that_may_not_be_made_of_rows_is_left_whole():
    hidden, square = torch.empty(4, 6, 8), torch.empty(6, 6, 8)
    assert batch_of(((hidden,), {"mask": torch.empty(4, 6), "causal": True})) == 4
    assert batch_of(((hidden,), {"cache": object()})) == batch_of(((square, torch.empty(6, 8)), {})) == 0


def test_they_are_chosen_only_on_request_and_only_for_rows():
    def plan(batch_first=True, **options):
        layers = (nn.TransformerEncoderLayer(64, 4, 4096, batch_first=batch_first) for _ in range(2))
        model = nn.Sequential(*layers)

        def step(model):
            return model(torch.randn(64, 512, 64)).square().mean()

        optimizer = torch.optim.AdamW(model.parameters())
        return memplan.plan(model, optimizer, step, gpu="h100", budget="700MiB", steps=2, **options).to_dict()

    found = plan(micro_batches=True)
    assert [each["module"] for each in found["micro_batches"]] == ["Sequential.0", "Sequential.1"]
    assert any("Batch statistics" in note for note in found["assumptions"])
    for options in ({}, {"batch_first": False, "micro_batches": True}):
        with pytest.raises(DoesNotFit):
            plan(**options)
    with pytest.raises(BadInput, match="cannot be exact"):
        plan(exact=True, micro_batches=True)
