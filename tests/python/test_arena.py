"""memplan's arena as the allocator of torch's tensors."""

import json
import subprocess
import sys

import pytest

# Each width leaves gaps that the next one does not fit.
FRAGMENTING = """
import json
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(6)), torch.nn.Linear(512, 3000)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
side, losses = torch.cuda.Stream(), []
for rows in (9000, 5000, 7001, 9000, 3333, 9000):
    with torch.cuda.stream(side):
        x = torch.randn(rows, 512, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    x.record_stream(torch.cuda.current_stream())
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(json.dumps({"losses": losses, "reserved": torch.cuda.max_memory_reserved()}))
"""


def test_the_arena_s_row_is_what_choosing_it_gives(trace):
    rows = {row["allocator"]: row for row in trace(FRAGMENTING).report["what_ifs"]}
    chosen = trace(FRAGMENTING, "--allocator=compacting")
    assert chosen.report["peak_reserved"] == rows["compacting"]["peak_reserved"] == rows["compacting"]["needed"]
    assert rows["compacting"]["needed"] < min(row["needed"] for name, row in rows.items() if name != "compacting")
    assert [row["allocator"] for row in chosen.report["what_ifs"]].count("compacting") == 1

    failed = trace(FRAGMENTING, f"--budget={rows['compacting']['needed']}", status=1)
    assert any("--allocator compacting" in remedy for remedy in failed.report["remedies"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [("torch.backends.cudnn.benchmark = True", "cudnn.benchmark"), ("pool = torch.cuda.MemPool()", "no pools")],
)
def test_what_needs_torch_s_own_allocator_is_refused(trace, line, cause):
    assert cause in trace(line + FRAGMENTING, "--allocator=compacting", status=2).stderr


def test_torch_s_variable_cannot_choose_it(trace, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "compacting")
    assert "--allocator" in trace(FRAGMENTING, status=2).stderr


@pytest.fixture
def planned(memplan_cli, write_script, tmp_path):
    """A script, and an exact plan for it that has to recompute or offload."""
    script, plan = write_script(FRAGMENTING), tmp_path / "plan.json"
    options = ("--gpu=h100", "--allocator=compacting", "--budget=660MiB", "--exact", "--steps=all")
    memplan_cli("plan", *options, "-o", plan, script, json_report=False)
    return script, plan


def test_a_plan_keeps_the_arena(planned, memplan_cli):
    script, plan = planned
    report = memplan_cli("trace", "--plan", plan, "--steps=all", script).report
    assert report["allocator"] == "compacting"
    assert report["peak_reserved"] == json.loads(plan.read_text())["predicted"]["peak_reserved"] <= 660 << 20


@pytest.mark.gpu
def test_a_run_in_the_arena_reserves_what_was_predicted_and_trains_the_same(planned, memplan_cli):
    script, plan = planned
    found = json.loads(memplan_cli("run", plan, script, json_report=False).stdout.splitlines()[-1])
    plain = subprocess.run([sys.executable, script], capture_output=True, check=True)
    assert found["losses"] == json.loads(plain.stdout)["losses"]
    assert found["reserved"] == json.loads(plan.read_text())["predicted"]["peak_reserved"]


@pytest.mark.gpu
def test_a_script_meets_the_arena_s_limits_as_errors():
    source = """
import pytest, torch
from memplan._torch.allocators import set_allocator
set_allocator("compacting")
torch.cuda.set_per_process_memory_fraction(0.01)
with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
    torch.empty(1 << 35, device="cuda")
x = torch.ones(1 << 20, device="cuda")
assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == x.nbytes
del x
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() == 0
with pytest.raises(RuntimeError, match="no pools"):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass
"""
    subprocess.run([sys.executable, "-c", source], check=True)
