"""Lazy logits share memory, and keep their identity, as real ones do. What they cannot make up for is refused."""

import pytest
import torch
import torch.nn.functional as F
from memplan import Unsupported
from planned import assert_same, plan_for
from torch import nn

CLASSES = 33
HERE = r"test_planned_aliases_of_logits\.py:\d+: "


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 3


def build(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, CLASSES)).to(device, torch.float64)
    return model, torch.randn(3, 4, 5).to(device, torch.float64)


def planned(model):
    return plan_for(model, loss_rows=5, head="M.2").apply(model)


def loss_of(logits):
    return F.cross_entropy(logits.reshape(-1, CLASSES), torch.arange(logits.numel() // CLASSES, device=logits.device))


DERIVED = {
    "row": lambda z: z[1],
    "view of a view": lambda z: z[:, 1:][0],
    "flat": lambda z: z.view(-1, CLASSES),
    "transposed": lambda z: z.transpose(1, 2),
    "transposed and packed": lambda z: z.transpose(1, 2).contiguous(),
    "packed already": lambda z: z.contiguous(),
    "packed slice": lambda z: z[:, 1:].contiguous(),
    "reshaped slice": lambda z: z[:, 1:].reshape(-1, CLASSES),
    "picked rows": lambda z: z[torch.tensor([2, 0], device=z.device)],
    "row picked by a tensor": lambda z: z[torch.tensor(1)],
    "scaled": lambda z: z / 2,
    "same dtype": lambda z: z.double(),
    "forced copy": lambda z: z.to(torch.float64, copy=True),
}


@pytest.mark.parametrize("written", ["parent", "derived", "sibling of a dropped parent"])
@pytest.mark.parametrize("name", DERIVED)
def test_a_write_reaches_views_and_spares_copies(torch_device, name, written):
    model, x = build(torch_device)

    def results():
        logits = model(x)
        derived, is_same = DERIVED[name](logits), DERIVED[name](logits) is logits
        if written.startswith("sibling"):
            logits = logits[1:]
        (derived if written == "derived" else logits).mul_(0.5)
        gradients = torch.autograd.grad(loss_of(logits) + derived.sin().sum(), list(model.parameters()))
        return logits + 0, derived + 0, is_same, derived.is_contiguous(), gradients

    expected = results()
    with planned(model):
        assert_same(results(), expected, 1e-12)


def test_tokens_banned_through_rows_are_not_picked(torch_device):
    model, x = build(torch_device)
    with torch.no_grad():
        expected = model(x[0])[:, :3].argmax(-1)
        assert not torch.equal(model(x[0]).argmax(-1), expected)
        with planned(model):
            logits = model(x[0])
            for row in range(len(logits)):
                logits[row][3:] = -torch.inf
            assert torch.equal(logits.argmax(-1), expected)


def test_a_view_with_no_living_relative_computes_only_its_rows(torch_device, monkeypatch):
    model, x = build(torch_device)
    with planned(model), torch.no_grad():
        last, linear, rows = model(x)[:, -1], F.linear, []
        monkeypatch.setattr(F, "linear", lambda x, *rest: rows.append(x.shape[:-1].numel()) or linear(x, *rest))
        before = last + 0
        last.contiguous().zero_()
        assert_same(last + 0, before)
    assert rows == [3]


def test_identity_attributes_and_metadata(torch_device):
    model, x = build(torch_device)
    with planned(model):
        logits = model(x)
        logits.hidden = logits.computed = "the script's own"
        assert logits.div_(2) is logits and logits.hidden == "the script's own"
        assert logits.unsqueeze_(0).shape == logits.shape == (1, 3, 4, CLASSES)


def test_a_custom_function_after_an_in_place_op(torch_device):
    model, x = build(torch_device)

    def gradients():
        logits = model(x)
        logits.div_(7)
        return torch.autograd.grad(loss_of(Tripled.apply(logits)), list(model.parameters()))

    expected = gradients()
    with planned(model):
        assert_same(gradients(), expected, 1e-12)
        logits = model(x)
        logits[0].div_(7)
        with pytest.raises(Unsupported, match=HERE):
            Tripled.apply(logits)


@pytest.mark.parametrize(
    "ask",
    [lambda z, _: z.retain_grad(), lambda z, _: z.register_hook(print), lambda z, loss: torch.autograd.grad(loss, z)],
)
def test_the_gradient_of_logits_that_the_loss_has_bypassed_is_refused(torch_device, ask):
    model, x = build(torch_device)
    with planned(model):
        loss = loss_of(logits := model(x))
        with pytest.raises(Unsupported, match=HERE + ".*own gradient"):
            ask(logits, loss)


def test_a_gradient_that_is_asked_for_in_time_is_kept(torch_device):
    model, x = build(torch_device)

    def gradient():
        (logits := model(x)).retain_grad()
        loss_of(logits).backward()
        return logits.grad

    expected = gradient()
    with planned(model):
        assert_same(gradient(), expected, 1e-12)


@pytest.mark.parametrize("then", ["read", "backward"])
@pytest.mark.parametrize("how", ["written", "kept from before", "replaced"])
@pytest.mark.parametrize("operand", ["hidden", "weight"])
def test_a_change_through_data_is_refused(torch_device, operand, how, then):
    model, x = build(torch_device)
    with planned(model):
        hidden = model[:2](x)
        tensor = hidden if operand == "hidden" else model[2].weight
        kept = tensor.data[0]
        loss = loss_of(logits := model[2](hidden))
        if how == "replaced":
            tensor.data = tensor.data * 2
        else:
            (tensor.data if how == "written" else kept).mul_(2)
        with pytest.raises(Unsupported, match=HERE + ".*updated since"):
            logits.sum() if then == "read" else loss.backward()


def test_a_read_through_data_changes_nothing(torch_device):
    model, x = build(torch_device)
    expected = model(x)
    with planned(model):
        logits = model(x)
        model[2].weight.data.norm()
        assert_same(logits.data, expected.data)
