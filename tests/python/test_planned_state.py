"""Weights, gradients and optimizer state on the host leave training as it was."""

import copy
import functools
import gc
import io
import threading
import time
import weakref

import pytest
import torch
from memplan import BadInput, Plan, Unsupported
from memplan._executor.activations import _Trip
from memplan._executor.link import Link
from memplan._executor.partial_step import PartialStep
from memplan._executor.weights import page_out
from planned import VOCABULARY, Model, assert_same, delay_copies, next_token_loss, plan_for, train

ON_GPU = [
    ("host", "host", "host", "gpu"),
    ("gpu", "gpu", "host", "gpu"),
    ("host", "gpu", "gpu", "gpu"),
    ("gpu", "gpu", "gpu", "gpu"),
]
ON_CPU = [("gpu", "host", "host", "cpu"), ("host", "host", "host", "cpu"), *ON_GPU[:2]]
OVERLAPPED = [("host", "host", "host", "cpu_overlapped")] * 2 + ON_CPU[:1] + ON_GPU[:1]
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "fused": lambda groups: torch.optim.AdamW(groups, fused=True),
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9, nesterov=True),
}


def build(device, optimizer="adamw", tied=True):
    torch.manual_seed(0)
    model = Model(tied).to(device)
    model.blocks[1].up.requires_grad_(False)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": 0.1 * (dim - 1)} for dim in (1, 2)
    ]
    return model, OPTIMIZERS[optimizer](groups)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("habit", ["in backward", "plain", "clipping", "accumulation", "scaler"])
def test_offloaded_state_is_bit_identical(torch_device, monkeypatch, optimizer, habit):
    delay_copies(monkeypatch)

    def run(planned):
        model, stepper = build(torch_device, optimizer)
        if planned:
            plan_for(model, 2, ON_GPU, update_in_backward=habit == "in backward", slots=2 + len(habit) % 2).apply(
                model, stepper
            )
        scaler = torch.amp.GradScaler(torch_device.type) if habit == "scaler" else None
        found = train(
            model,
            stepper,
            accumulate=1 + (habit == "accumulation"),
            clip=habit in ("clipping", "scaler") and 0.5,
            scaler=scaler,
        )
        return found, stepper.state_dict()["state"]

    assert_same(run(True), run(False))


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_cpu_updates_differ_by_rounding(torch_device, monkeypatch, in_backward, optimizer):
    delay_copies(monkeypatch)
    expected = train(*build(torch_device, optimizer, tied=False))
    model, stepper = build(torch_device, optimizer, tied=False)
    plan_for(model, None, ON_CPU, update_in_backward=in_backward, fused=True).apply(model, stepper)
    assert_same(train(model, stepper), expected, 2e-4)


@pytest.mark.parametrize("habit", ["clipping", "scaler", "zeroing"])
def test_an_update_outlasts_step_and_whatever_needs_it_waits(torch_device, monkeypatch, habit):
    finished, original = [], PartialStep.run

    def slowly(step, updates):
        time.sleep(0.02 * (threading.current_thread() is not threading.main_thread()))
        original(step, updates)
        finished.append(step)

    def run(chunks):
        model, optimizer = build(torch_device, "fused" if habit == "scaler" else "adamw")
        if habit == "zeroing":
            optimizer.zero_grad = functools.partial(optimizer.zero_grad, set_to_none=False)
        plan_for(model, None, chunks).apply(model, optimizer)
        optimizer.register_step_post_hook(lambda *_: finished.clear())
        scaler = torch.amp.GradScaler(torch_device.type) if habit == "scaler" else None
        found = train(model, optimizer, clip=habit == "clipping" and 0.5, scaler=scaler)
        return found, optimizer.state_dict()["state"]

    monkeypatch.setattr(PartialStep, "run", slowly)
    delay_copies(monkeypatch)
    within_step = run([(*places, update.removesuffix("_overlapped")) for *places, update in OVERLAPPED])
    assert not finished
    assert_same(run(OVERLAPPED), within_step)
    assert finished


@pytest.mark.parametrize("chunks", [ON_GPU, ON_CPU, OVERLAPPED], ids=["gpu", "cpu", "overlapped"])
def test_a_checkpoint_resumes_with_or_without_the_plan_and_a_plan_can_be_removed(torch_device, chunks):
    tolerance = 0 if chunks is ON_GPU else 1e-3
    expected = train(*build(torch_device, tied=False), steps=4)["weights"]
    model, optimizer = build(torch_device, tied=False)
    plan = plan_for(model, 1, chunks, update_in_backward=chunks is not OVERLAPPED)
    with plan.apply(model, optimizer):
        train(model, optimizer, steps=2)
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        assert all(type(p) is torch.nn.Parameter for p in copy.deepcopy(model).parameters())
    assert all(type(p) is torch.nn.Parameter and p.device.type == torch_device.type for p in model.parameters())
    assert_same(train(model, optimizer, steps=2, first=2)["weights"], expected, tolerance)

    for planned in (False, True):
        model, optimizer = build(torch_device, tied=False)
        if planned:
            plan.apply(model, optimizer)
            train(model, optimizer, steps=1, first=9)
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        assert_same(train(model, optimizer, steps=2, first=2)["weights"], expected, tolerance)


def test_plans_are_removed_in_any_order_or_dropped_with_their_models(torch_device):
    def planned():
        model = Model().to(torch_device)
        optimizer = torch.optim.SGD(model.parameters())
        applied = plan_for(model, 1, [("host", "host", "host", "gpu")], loss_rows=16).apply(model, optimizer)
        train(model, optimizer, steps=1)
        return model, applied

    dropped = weakref.ref(planned()[0])
    gc.collect()
    assert dropped() is None
    move = torch.nn.Module._apply
    (_, first), (model, second) = planned(), planned()
    assert torch.nn.Module._apply is move
    first.remove()
    with pytest.raises(Unsupported, match="remove the plan"):
        model.double()
    second.remove()
    assert model.double().head.weight.dtype == torch.float64


def test_a_closure_and_a_scheduler(torch_device):
    def run(planned):
        model, optimizer = build(torch_device)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if planned:
            plan_for(model, None, ON_GPU).apply(model, optimizer)
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            optimizer.step(
                lambda: next_token_loss(model, torch.randint(VOCABULARY, (2, 9), device=torch_device)).backward()
            )
            scheduler.step()
        return dict(model.state_dict())

    assert_same(run(True), run(False))


def test_what_the_trace_did_not_show_is_refused_when_updating_in_backward(torch_device):
    for options in ({"clip": 1}, {"accumulate": 2}):
        model, optimizer = build(torch_device)
        plan_for(model, None, ON_GPU, update_in_backward=True).apply(model, optimizer)
        with pytest.raises(Unsupported, match="plan again"):
            train(model, optimizer, **options)


def test_another_model_is_refused(torch_device):
    model, optimizer = build(torch_device)
    with pytest.raises(BadInput, match="another model"):
        plan_for(Model(), 0).apply(model, optimizer)


@pytest.mark.gpu
def test_a_model_moves_to_the_gpu_without_its_paged_weights():
    expected = train(*build("cuda"))
    model, optimizer = build("cpu")
    before = torch.cuda.memory_allocated()
    with plan_for(model, None, ON_GPU[:1], slots=2).apply(model, optimizer, device="cuda"):
        assert torch.cuda.memory_allocated() - before < (2 << 20) + 100_000
        assert_same(train(model, optimizer), expected)


def test_replacing_data_takes_effect(torch_device):
    def halve_gradients(optimizer, *_):
        for parameter in (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None):
            parameter.grad.data = parameter.grad.data / 2

    def run(chunks):
        model, optimizer = build(torch_device, "sgd")
        optimizer.register_step_pre_hook(halve_gradients)
        with plan_for(model, None, chunks).apply(model, optimizer):
            for parameter in model.parameters():
                parameter.data = parameter.data.clamp(-0.05, 0.05)
            return train(model, optimizer)

    assert_same(run(ON_GPU), run(None))


def test_what_refers_to_replaced_data_keeps_the_old_values(torch_device):
    model, optimizer = build(torch_device)
    with plan_for(model, None, ON_GPU[:1]).apply(model, optimizer):
        weight = model.head.weight
        with pytest.raises(Unsupported, match="same shape and dtype"):
            weight.data = weight.data.double()
        backup, expected = weight.data, weight.detach().clone()
        weight.data = torch.zeros_like(backup)
        assert_same([backup, weight.detach()], [expected, torch.zeros_like(expected)])


def test_a_weight_that_was_spilled_while_loading_can_be_cast(torch_device):
    """As PEFT does to its adapters."""
    layer = torch.nn.Linear(8, 8, dtype=torch.bfloat16, device=torch_device)
    expected = layer.weight.detach().float()
    page_out(layer.weight, Link(layer.weight.device))
    layer.weight.data = layer.weight.data.to(torch.float32)
    assert_same(layer.weight, expected)
    assert type(layer.weight) is torch.nn.Parameter
    assert layer.weight.requires_grad


def test_what_is_offloaded_does_not_depend_on_where_the_weights_are(torch_device, monkeypatch):
    """A paged weight's views come and go, and their addresses are used again."""
    sent, send = [], _Trip.__init__
    monkeypatch.setattr(_Trip, "__init__", lambda *arguments: sent.append(1) or send(*arguments))

    def count(chunks):
        model, optimizer = build(torch_device)
        fields = plan_for(model, None, chunks).to_dict()
        fields["segments"] = [
            {"module": f"M.blocks.{i}", "recompute": [], "offload": ["native_layer_norm#0", "mul#2", "saved#1"]}
            for i in range(3)
        ]
        with Plan(fields).apply(model, optimizer):
            sent.clear()
            train(model, optimizer, steps=20)
            return len(sent)

    assert count(ON_GPU[:1]) == count(None) > 0


def test_a_cpu_update_shares_its_chunk_with_a_frozen_weight_that_is_still_in_use(torch_device, monkeypatch):
    """As an adapter does with the weight that it adapts."""
    wait, run_step = Link.wait_for_slot, PartialStep.run
    monkeypatch.setattr(Link, "wait_for_slot", lambda link, stream: time.sleep(0.02) or wait(link, stream))
    monkeypatch.setattr(PartialStep, "run", lambda step, updates: time.sleep(0.01) or run_step(step, updates))

    def run(chunks):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(6))).to(torch_device)
        model[3:5].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters())
        with plan_for(model, None, chunks, update_in_backward=True).apply(model, optimizer):
            return train(model, optimizer, loss=lambda m, _: m(torch.randn(4, 128, device=torch_device)).sum())

    assert_same(run(ON_CPU[1:2]), run(None), 1e-5)
