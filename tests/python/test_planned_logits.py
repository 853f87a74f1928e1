"""Logits that a plan puts off behave as the real ones do, wherever they come from and whatever takes them."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from memplan import Unsupported
from planned import WIDTH, Model, assert_same, next_token_loss, plan_for, train
from torch import nn
from torch.utils.checkpoint import checkpoint

CLASSES = 33
HEADS = {
    "layer": ("M.head", lambda model, h: model.head(h)),
    "linear": ("M.head.weight", lambda model, h: F.linear(h, model.head.weight, bias=model.head.bias)),
    "transposed": ("M.head.weight", lambda model, h: h @ model.head.weight.T),
    "wide": ("M.wide", lambda model, h: torch.matmul(h, model.wide)),
}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 5


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().sum()

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream * ctx.saved_tensors[0]


def flat(logits, target):
    return F.cross_entropy(logits.reshape(-1, CLASSES), target.view(-1))


def looked_at(logits):
    with torch.no_grad():
        logits.argmax(-1)
    return logits


def penalized(head, h, y):
    loss = flat(head(h), y)
    return loss + torch.autograd.grad(loss, h, create_graph=True)[0].square().sum()


def checkpointed(reentrant):
    def run(function, *args):
        return checkpoint(function, *args, use_reentrant=reentrant)

    return {
        f"head in a checkpoint, {reentrant=}": lambda head, h, y: flat(run(head, h), y),
        f"loss in a checkpoint, {reentrant=}": lambda head, h, y: run(flat, head(h), y),
        f"both in a checkpoint, {reentrant=}": lambda head, h, y: run(lambda h: flat(head(h), y), h),
        f"read in a checkpoint, {reentrant=}": lambda head, h, y: run(lambda h: head(h).sin().sum(), h),
        f"read in a later checkpoint, {reentrant=}": lambda head, h, y: run(lambda z: z.sin().sum(), head(h)),
    }


LOSSES = {
    "plain": lambda head, h, y: flat(head(h), y),
    "through a Function": lambda head, h, y: flat(Doubled.apply(head(h)), y),
    "saved by a Function": lambda head, h, y: Squares.apply(head(h) / 3),
    "looked at first": lambda head, h, y: flat(looked_at(head(h)), y),
    "gradient penalty": penalized,
    "transposed and written": lambda head, h, y: F.cross_entropy(head(h).transpose(1, 2).mul_(2), y),
    "called twice": lambda head, h, y: flat(head(h), y) + flat(head(h.sin()), y),
    **checkpointed(True),
    **checkpointed(False),
}


class Head(nn.Module):
    def __init__(self, head="layer", loss=lambda head, h, y: head(h)):
        super().__init__()
        self.body, self.head = nn.Linear(5, 8), nn.Linear(8, CLASSES)
        self.wide = nn.Parameter(torch.randn(8, CLASSES))
        self.project, self.loss = HEADS[head][1], loss

    def forward(self, x, target=None):
        return self.loss(lambda h: self.project(self, h), self.body(x).tanh(), target)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("head", HEADS)
def test_gradients_are_the_same(torch_device, head, loss):
    def results(**measures):
        torch.manual_seed(0)
        model = Head(head, LOSSES[loss]).to(torch_device, torch.float64)
        x, target = torch.randn(3, 11, 5).to(torch_device, torch.float64), torch.randint(CLASSES, (3, 11))
        if measures:
            plan_for(model, head=HEADS[head][0], **measures).apply(model, torch.optim.SGD(model.parameters()))
        (value := model(x, target.to(torch_device))).backward()
        return value, {name: p.grad + 0 for name, p in model.named_parameters() if p.grad is not None}

    expected = results()
    assert_same(results(loss_rows=5), expected, 1e-12)
    assert_same(results(loss_rows=5, seed=3), expected, 1e-12)
    assert_same(results(loss_rows=5, seed=4, chunks=[("host", "host", "host", "gpu")]), expected, 1e-12)


@pytest.mark.parametrize("head", HEADS)
def test_the_whole_logits_never_exist_until_the_plan_is_removed(torch_device, monkeypatch, head):
    model, x, linear, rows = Head(head).to(torch_device), torch.randn(20, 5, device=torch_device), F.linear, []
    with plan_for(model, loss_rows=8, head=HEADS[head][0]).apply(model):
        logits = model(x)
        monkeypatch.setattr(F, "linear", lambda x, *rest: rows.append(len(x)) or linear(x, *rest))
        flat(logits, torch.zeros(20, dtype=torch.long, device=torch_device)).backward()
        monkeypatch.undo()
    assert rows == [8, 8, 4] and type(model(x)) is torch.Tensor


@pytest.mark.parametrize("read", [lambda z: z, lambda z: z.sum().backward(), looked_at])
def test_logits_free_their_hidden_states_without_the_collector(torch_device, read):
    hidden = []
    model = Head(loss=lambda head, h, _: hidden.append(weakref.ref(h.untyped_storage())) or head(h)).to(torch_device)
    with plan_for(model, loss_rows=8).apply(model):
        gc.disable()
        try:
            read(model(torch.randn(20, 5, device=torch_device)))
            assert hidden[0]() is None
        finally:
            gc.enable()


def test_logits_whose_input_was_overwritten_are_refused(torch_device):
    model = Head(loss=lambda head, h, _: (head(h := h.clone()), h.zero_())[0]).to(torch_device)
    with plan_for(model, loss_rows=8).apply(model), pytest.raises(Unsupported, match="updated since"):
        model(torch.randn(20, 5, device=torch_device)).sum()


@pytest.mark.parametrize("head", HEADS)
def test_inference_under_autocast(torch_device, head):
    model, x = Head(head).to(torch_device), torch.randn(20, 5, device=torch_device)

    def results():
        with torch.inference_mode(), torch.autocast(torch_device.type, torch.bfloat16):
            return flat(model(x), torch.zeros(20, dtype=torch.long, device=torch_device)), model(x) + 0

    expected = results()
    with plan_for(model, loss_rows=8, head=HEADS[head][0]).apply(model):
        assert_same(results(), expected, 0.02)


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("loss", [next_token_loss, lambda model, tokens: Squares.apply(model(tokens)) / 1000])
def test_training_with_an_embedding_for_a_head(torch_device, loss, in_backward):
    class Tied(Model):
        def forward(self, tokens):
            x = self.embed(tokens)
            for block in self.blocks:
                x = block(x)
            return x @ self.embed.weight.T / WIDTH

    results, state = [], {"chunks": [("host", "host", "host", "gpu")], "update_in_backward": in_backward}
    for planned in (False, True):
        torch.manual_seed(0)
        model = Tied().to(torch_device)
        optimizer = torch.optim.SGD(model.parameters())
        if planned:
            plan_for(model, 3, loss_rows=16, head="M.embed.weight", **state).apply(model, optimizer)
        results.append(train(model, optimizer, loss=loss))
    assert_same(*results, 1e-5)
