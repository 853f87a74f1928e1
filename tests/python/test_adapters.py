"""Libraries are found by their import, and their kernels are recorded with one call."""

import importlib.util
from importlib import metadata

import memplan
import pytest
import torch
from memplan._native import _core
from memplan._reports.estimates import Estimates

STEP = "nn.Linear(8, 8).cuda()(torch.ones(8, device='cuda')).sum().backward()\n"


def test_a_recorded_kernel_has_its_name_operands_workspace_and_work(trace):
    source = """
    from memplan._worker.device.kernels import record_kernel
    kept, overwritten = (torch.full((4,), 7, device="cuda") for _ in range(2))
    class Fused(nn.Module):
        def forward(self, x):
            result = torch.empty_like(x)
            record_kernel("demo::fused", reads=[x, kept], writes=[result, overwritten], workspace=[64 * MIB, 32 * MIB], flops=4e12, is_exact=True)
            return result
    Fused()(torch.empty(4 * MIB, device="cuda"))
    assert (kept[0].item(), overwritten[0].item()) == (7, 0)
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()
    """
    report = trace(source, "--save-trace", "run.trace").report
    assert (report["peak"]["op"], report["peak"]["module"]) == ("demo::fused", "Fused")
    assert (report["breakdown"]["workspace"], report["peak_requested"]) == (96 << 20, (128 << 20) + 64)
    assert report["ops"]["estimated"] == 0
    with open("run.trace", "rb") as file:
        (fused,) = (op for op in Estimates(_core.Trace.decode(file.read()), None).ops if op.op == "demo::fused")
    # An H100 does some 800 TFLOP/s.
    assert fused.flops == 4e12 and 0.004 < fused.seconds < 0.008


def test_plain_pytorch_names_no_adapter(trace):
    outcome = trace(STEP + "torch.optim.AdamW([torch.ones(1, requires_grad=True)]).step()")
    assert outcome.report["adapters"] == {} and "Adapters" not in outcome.stdout


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="this torch brings no Triton")
def test_triton_is_named_once_a_kernel_is_launched(trace):
    report = trace("""
        import triton, triton.language as tl
        @triton.jit
        def fill(pointer):
            tl.store(pointer + tl.arange(0, 64), 1)
        fill[(1,)](torch.empty(64, device="cuda"))
    """).report
    assert (list(report["adapters"]), report["ops"]["estimated"]) == (["triton"], 0)


@pytest.mark.libraries
def test_an_imported_library_is_named_and_a_saved_trace_keeps_that(trace, memplan_cli):
    outcome = trace("import safetensors\n" + STEP, "--save-trace", "run.trace")
    version = metadata.version("safetensors")
    assert (
        outcome.report["adapters"] == {"safetensors": version} and f"Adapters: safetensors {version}" in outcome.stdout
    )
    assert memplan_cli("replay", "run.trace").report["adapters"] == outcome.report["adapters"]


@pytest.mark.libraries
def test_a_report_does_not_name_the_libraries_of_an_earlier_call():
    import safetensors

    model = torch.nn.Linear(8, 8)
    steps = (lambda: safetensors and model(torch.ones(8)).sum(), lambda: model(torch.ones(8)).sum())
    named = [list(memplan.trace(model, None, step, gpu="h100", steps=1).adapters) for step in steps]
    assert named == [["safetensors"], []]
