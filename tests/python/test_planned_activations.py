"""Keeping, recomputing and offloading leave training as it was, to the bit."""

import gc

import pytest
import torch
from memplan._executor.activations import _Trip
from memplan._executor.link import Link
from planned import VOCABULARY, Model, assert_same, delay_copies, next_token_loss, plan_for, train
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

FORWARD_ONLY = ("aten::addmm", "aten::silu", "aten::native_layer_norm", "aten::_softmax", "aten::rsqrt")


def both(make, device, seed, **options):
    results = []
    for planned in (False, True):
        torch.manual_seed(0)
        model = make().to(device)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        if planned:
            plan_for(model, seed).apply(model, optimizer)
        results.append(train(model, optimizer, steps=2, **options))
    return results


@pytest.mark.parametrize("seed", range(12))
def test_any_choice_gives_the_same_gradients(torch_device, monkeypatch, seed):
    delay_copies(monkeypatch, seed)
    assert_same(*both(Model, torch_device, seed, autocast=torch.bfloat16 if seed % 3 == 0 else None))


def test_choices_take_effect_and_no_weight_or_storage_moves_twice(torch_device, monkeypatch):
    model, sent, reruns, send = Model().to(torch_device), [], 0, Link.send
    monkeypatch.setattr(Link, "send", lambda link, span, *rest: sent.append(span) or send(link, span, *rest))
    for seed in range(4):
        sent.clear()
        with plan_for(model, seed).apply(model):
            loss = next_token_loss(model, torch.randint(VOCABULARY, (3, 20), device=torch_device))
            with torch.autograd.profiler.profile() as backward:
                loss.backward()
        reruns += sum(op.name in FORWARD_ONLY for op in backward.function_events)
        addresses = [span.address for span in sent]
        assert len(set(addresses)) == len(addresses) > 0 and not set(addresses) & {
            p.data_ptr() for p in model.parameters()
        }
    assert reruns > 10


class Images(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(
                nn.Sequential(
                    nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1)
                )
                for _ in range(3)
            )
        )


@pytest.mark.parametrize("seed", range(5))
def test_batch_norm_is_not_updated_twice(torch_device, seed):
    def loss(model, tokens):
        return model(torch.randn(2, 4, 9, 9, device=tokens.device)).square().mean()

    assert_same(*both(Images, torch_device, seed, loss=loss))


def test_frozen_inputs_and_the_scripts_own_checkpoints(torch_device):
    def make():
        model = Model().requires_grad_(False)
        model.blocks[1].qkv.requires_grad_()
        model.blocks[2].forward = lambda x, forward=model.blocks[2].forward: checkpoint(forward, x, use_reentrant=False)
        return model

    for seed in range(4):
        assert_same(*both(make, torch_device, seed))


@pytest.mark.gpu
def test_blocks_on_another_stream(monkeypatch):
    delay_copies(monkeypatch)
    side = torch.cuda.Stream()

    def make():
        def on_side(x, forward):
            side.wait_stream(main := torch.cuda.current_stream())
            x.record_stream(side)
            with torch.cuda.stream(side):
                torch.cuda._sleep(3_000_000)
                y = forward(x)
            main.wait_stream(side)
            y.record_stream(main)
            return y

        model = Model()
        model.blocks[1].forward = lambda x, forward=model.blocks[1].forward: on_side(x, forward)
        return model

    for seed in range(5):
        assert_same(*both(make, "cuda", seed), tolerance=1e-6)


def test_a_write_to_a_saved_tensor_is_still_an_error(torch_device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(torch_device)
    fields = plan_for(model).to_dict() | {"segments": [{"module": "M.0", "recompute": [], "offload": []}]}
    type(plan_for(model))(fields).apply(model)
    with pytest.raises(RuntimeError, match="inplace"):
        model(torch.ones(4, device=torch_device)).mul_(2).sum().backward()


def test_nothing_outlives_a_forward_pass_that_fails_or_has_no_backward(torch_device):
    model = Model().to(torch_device)
    plan_for(model, 1).apply(model)
    failing, storages = [], []
    for module in model.blocks.modules():
        module.register_forward_hook(lambda *call: storages.append(StorageWeakRef(call[2].untyped_storage())))
    model.blocks[2].drop.register_forward_hook(lambda *_: 1 / 0 if failing else None)
    gc.collect()
    of_other_tests = [each for each in gc.get_objects() if type(each) is _Trip]
    gc.disable()
    try:
        for step in range(100):
            failing[:] = [True] * (step % 3 == 0)
            try:
                loss = next_token_loss(model, torch.randint(VOCABULARY, (2, 8), device=torch_device))
                if step % 3 == 1:
                    loss.backward()
            except ZeroDivisionError:
                pass
            loss = None
            if torch_device.type == "cuda" and step in (10, 99):
                level = torch.cuda.memory_allocated() if step == 10 else level  # noqa: F821
                assert torch.cuda.memory_allocated() == level
        assert all(storage.expired() for storage in storages)
        assert sum(type(each) is _Trip for each in gc.get_objects()) == len(of_other_tests)
    finally:
        gc.enable()
