import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import memplan
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def job(device):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Dropout(0.1), nn.Linear(2048, 10))
        x, y = torch.randn(512, 784), torch.randint(10, (512,))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def test_it_agrees_with_the_command_wherever_the_model_is(trace):
    expected = trace("""
        with torch.device("cuda"):
            model = nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), nn.Dropout(0.1), nn.Linear(2048, 10))
            x, y = torch.randn(512, 784), torch.randint(10, (512,))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(10):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    """).report
    for device in ("meta", "cpu"):
        report = memplan.trace(*job(device), gpu="h100")
        assert (report.peak_allocated, report.breakdown) == (expected["peak_allocated"], expected["breakdown"])


def test_the_caller_is_untouched():
    model, optimizer, step = job("cpu")
    step()
    weights, random_state = [p.clone() for p in model.parameters()], torch.get_rng_state()
    report = memplan.trace(model, optimizer, step, gpu="t4", budget="20MiB")
    assert report.out_of_memory and "DOES NOT FIT on t4" in str(report)
    assert all(map(torch.equal, weights, model.parameters())) and torch.equal(random_state, torch.get_rng_state())
    assert {state["step"].item() for state in optimizer.state.values()} == {1}


def test_a_checkpoint_may_be_given_a_tensor_on_the_cpu():
    def step(model):
        return checkpoint(model, torch.randn(512, 784), use_reentrant=False)

    assert memplan.trace(*job("cpu")[:2], step, gpu="h100", steps=2).breakdown["optimizer_state"]


def test_steps_may_take_the_model_make_their_batch_and_return_a_loss():
    model = nn.Linear(1024, 1024, device="meta")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    peaks = set()
    for device in ("cuda", "meta", "cpu"):
        report = memplan.trace(
            model, optimizer, lambda net, on=device: net(torch.ones(64, 1024, device=on)).sum(), gpu="h100"
        )
        assert any("only returned a loss" in assumption for assumption in report.assumptions)
        peaks.add(report.peak_allocated)
    assert len(peaks) == 1


def test_errors_leave_the_worker_usable():
    model, optimizer, step = job("meta")
    with pytest.raises(memplan.ScriptFailed, match="ZeroDivisionError"):
        memplan.trace(model, optimizer, lambda: 1 / 0, gpu="h100")
    lock = threading.Lock()
    with pytest.raises(memplan.BadInput, match="cannot copy"):
        memplan.trace(model, optimizer, lambda: lock, gpu="h100")
    assert memplan.trace(model, optimizer, step, gpu="h100").verdict == "fits"


def test_later_calls_reuse_the_worker():
    def parent_of_the_step():
        def step():
            raise RuntimeError(__import__("os").getppid())

        with pytest.raises(memplan.ScriptFailed) as caught:
            memplan.trace(nn.Linear(1, 1), None, step, gpu="h100")
        return str(caught.value).splitlines()[0]

    assert parent_of_the_step() == parent_of_the_step()


@pytest.mark.gpu
def test_a_model_on_a_real_gpu():
    # The peak counts all that the process has ever held.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        fresh.submit(trace_and_train_on_the_gpu).result()


def trace_and_train_on_the_gpu():
    model, optimizer, step = job("cuda")
    before, random_state = torch.cuda.memory_stats(), torch.cuda.get_rng_state()
    report = memplan.trace(model, optimizer, step)
    assert torch.cuda.memory_stats() == before and torch.equal(random_state, torch.cuda.get_rng_state())
    for _ in range(3):
        step()
    assert report.peak_allocated == torch.cuda.max_memory_allocated()
