"""A watch reports each use of a storage before it happens, and changes nothing else."""

import gc

import memplan
import pytest
import torch
import torch.nn.functional as F
from memplan._native import _tracer
from memplan._torch.internals import unobserved
from planned import VOCABULARY, Model, assert_same, next_token_loss, train
from torch.multiprocessing.reductions import StorageWeakRef


@pytest.fixture
def watching():
    watches = []

    def start(tensor, reads=True, on_use=None):
        uses = []
        watches.append(watch := _tracer.Watch(on_use or (lambda *use: uses.append(use))))
        watch.add(tensor._cdata, 7, reads)
        watch.arm()
        return watch, uses

    yield start
    for watch in watches:
        watch.close()


def fused_step(x):
    (parameter := torch.nn.Parameter(x)).grad = torch.ones_like(x)
    torch.optim.SGD([parameter], fused=True).step()


def normalize(x, training):
    F.batch_norm(torch.ones(2, 4, device=x.device), x, torch.ones_like(x), training=training)


WRITES = [
    lambda x: x.data.mul_(2),
    lambda x: x.detach()[1:].zero_(),
    lambda x: x.__setitem__(0, 1.0),
    lambda x: torch.add(x, x, out=x),
    lambda x: torch._foreach_add_([torch.ones_like(x), x], 1.0),
    lambda x: x.data.resize_(100),
    lambda x: x.untyped_storage().copy_(torch.ones_like(x).untyped_storage()),
    lambda x: normalize(x, training=True),
    fused_step,
]
READS = [
    lambda x: x[0].item(),
    lambda x: x.to("cpu", copy=True),
    lambda x: torch.empty_like(x).copy_(x.data),
    lambda x: torch.cat([x, x]),
    lambda x: torch._foreach_norm([x]),
    lambda x: x.view(2, 2).t().reshape(4),
    lambda x: normalize(x, training=False),
]


@pytest.mark.parametrize("action", WRITES + READS)
@pytest.mark.parametrize("reads", [True, False])
def test_reads_and_writes_are_told_apart(torch_device, watching, action, reads):
    _, uses = watching(x := torch.ones(4, device=torch_device), reads)
    action(x)
    assert any(writes for *_, writes in uses) == (action in WRITES)
    assert bool(uses) == (reads or action in WRITES)


def test_views_metadata_and_unobserved_ops_are_no_use(torch_device, watching):
    _, uses = watching(x := torch.ones(4, device=torch_device))
    x.view(2, 2).t().detach().unsqueeze_(0).split(1)
    x.reshape(2, 2).contiguous().to(torch_device).float().requires_grad_()
    torch.zeros_like(x).is_same_size(x.new_ones(3))
    with unobserved():
        x.add_(1)
    assert not uses


def test_it_is_called_before_the_op_and_its_error_reaches_the_caller(torch_device, watching):
    error, x = KeyError("refused"), torch.ones(4, device=torch_device)

    def refuse(*_):
        raise error

    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    watch, _ = watching(x, on_use=refuse)
    for action in (x.zero_, loss.backward):
        with pytest.raises(KeyError) as raised:
            action()
        assert raised.value is error
    watch.close()
    assert x.sum() == 4


def test_entries_are_weak_and_can_be_replaced_or_cleared(torch_device, watching):
    watch, uses = watching(x := torch.ones(4, device=torch_device))
    watch.add(x._cdata, 8, False)
    x.sum(), x.add_(x)
    watch.clear()
    x.add_(1)
    assert uses == [(8, "aten::add_", True)]
    watch.add(x._cdata, 9, True)
    storage = StorageWeakRef(x.untyped_storage())
    del x
    assert storage.expired()


def test_watches_coexist_and_leave_the_thread_as_it_was(watching):
    gc.collect()  # an earlier test's graph would keep the dispatch key on
    x, uses = torch.ones(4), []
    before = torch._C._dispatch_tls_local_include_set()
    first, first_uses = watching(x)
    second = _tracer.Watch(lambda *use: uses.append(use))
    second.add(x._cdata, 1, True)
    x.sum()
    second.arm()
    x.sum()
    first.close()
    x.sum()
    del second
    assert torch._C._dispatch_tls_local_include_set() == before
    x.sum()
    assert (first_uses, uses) == ([(7, "aten::sum", False)] * 2, [(1, "aten::sum", False)] * 2)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_training_is_the_same_under_a_watch(torch_device, watching, autocast):
    results = []
    for is_watched in (False, True):
        torch.manual_seed(0)
        model = Model().to(torch_device)
        uses = watching(model.head.weight)[1] if is_watched else []
        results.append(train(model, torch.optim.AdamW(model.parameters()), steps=2, autocast=autocast))
    assert uses
    assert_same(*results)


def test_a_trace_is_the_same_under_a_watch():
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(model, optimizer, is_watched):
        uses = []
        watch = _tracer.Watch(lambda *use: uses.append(use))
        if is_watched:
            watch.add(model.head.weight._cdata, 0, True)
            watch.arm()
        next_token_loss(model, torch.randint(VOCABULARY, (3, 20), device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
        watch.close()
        assert bool(uses) == is_watched

    plain, watched = (
        memplan.trace(model, optimizer, lambda m, o, each=each: step(m, o, each), gpu="h100", steps=2).to_dict()
        for each in (False, True)
    )
    assert watched == plain
