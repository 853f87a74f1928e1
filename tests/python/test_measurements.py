"""The probe, the cache, and traces that use it."""

import dataclasses
import json
import multiprocessing
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from memplan import BadInput
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.measurements import Measurement, Platform
from memplan._gpus.cache import Cache
from memplan._gpus.catalog import find_gpu, profile_name
from memplan._torch.versions import installed_versions
from memplan._tracing.probe import Probe, Unmeasurable

H100 = Platform("NVIDIA H100 80GB HBM3", *installed_versions())
CALL = "aten::relu(f32[256]{1})"
WITH_SCRATCH = "+1024 +67108864 -1 => (f32[256]{1}#0)"
SCRIPT = 'torch.empty(256, device="cuda").relu()'
FOUND = Measurement(WITH_SCRATCH, WITH_SCRATCH, 1e-6)


def test_the_probe_records_allocations_in_order_and_survives_errors():
    with Probe("cpu") as probe:
        with pytest.raises(Unmeasurable, match="cannot be multiplied"):
            probe.measure("aten::mm(f32[2,3]{3,1},f32[2,3]{3,1})")
        measured = probe.measure("aten::_softmax(f32[4,8]{16,2},1,false)")
    assert measured.steady == "+128 +128 -1 => (f32[4,8]{8,1}#0)"


def test_only_measurements_of_the_same_platform_are_used(trace):
    Cache().store(
        [(dataclasses.replace(H100, **other), CALL, FOUND) for other in ({"gpu": "NVIDIA L4"}, {"torch": "2.0"})]
    )
    assert trace(SCRIPT).report["ops"]["measured"] == 0
    Cache().store([(H100, CALL, FOUND)])
    report = trace(SCRIPT).report
    assert (report["ops"]["measured"], report["peak_requested"]) == (1, 2048 + (64 << 20))


def test_export_clear_and_import(memplan_cli):
    def cache(*arguments, status=0):
        return memplan_cli("cache", *arguments, status=status, json_report=False)

    Cache().store([(H100, CALL, FOUND)])
    cache("export", "team.json")
    assert "Removed 1" in cache("clear").stdout and "empty" in cache("list").stdout
    document = json.loads(Path("team.json").read_text())
    document["measurements"].append(document["measurements"][0] | {"steady": "-0 => ()"})
    Path("bad.json").write_text(json.dumps(document))
    assert "measurement 2: expected a live block" in cache("import", "bad.json", status=2).stderr
    assert Cache().platforms() == {}
    Path("utf16.json").write_text(Path("team.json").read_text(), encoding="utf-16")
    cache("import", "utf16.json")
    assert Cache().read(H100) == {CALL: FOUND} and CALL in cache("list", "--calls").stdout


def test_a_calibrated_profile_serves_an_unknown_card_and_travels(memplan_cli, trace):
    name = profile_name("NVIDIA RTX A9000", 51_033_931_776)
    card = dataclasses.replace(find_gpu("h100"), name=name, device_name="NVIDIA RTX A9000", total_memory=1 << 30)
    Cache().store([], [card])
    memplan_cli("cache", "export", "team.json", json_report=False)
    Cache().clear()
    assert "unknown GPU" in trace(SCRIPT, gpu="RTX A9000", status=2).stderr
    memplan_cli("cache", "import", "team.json", json_report=False)
    outcome = trace('assert "A9000" in torch.cuda.get_device_name()\n' + SCRIPT, gpu="RTX A9000")
    assert (outcome.report["gpu"], outcome.report["limit"]) == ("rtxa9000-48gb", card.total_memory - card.context)
    assert outcome.assumes("left in the cache")


@pytest.mark.parametrize(
    "damage",
    [{"major": "9"}, {"multiprocessors": 0}, {"context": 1 << 49}, {"name": ""}, {"half_tflops": float("nan")}],
)
def test_an_impossible_profile_is_refused(damage):
    with pytest.raises(BadInput, match="profile"):
        GpuProfile.from_json(dataclasses.asdict(find_gpu("h100")) | damage)


def test_a_damaged_cache_is_set_aside(capsys):
    Cache().path.write_bytes(b"not a database" * 100)
    Cache().store([(H100, CALL, FOUND)])
    assert Cache().platforms() == {H100: 1} and "set aside" in capsys.readouterr().err
    assert len(list(Cache().path.parent.glob("*.damaged-*"))) == 1


def test_a_newer_cache_is_left_alone(trace):
    sqlite3.connect(Cache().path).execute("PRAGMA user_version = 2").connection.close()
    assert trace(SCRIPT).assumes("upgrade memplan")


def write_many(writer):
    for number in range(20):
        Cache().store([(H100, f"{writer} {number}", FOUND)])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_many_writers_and_one_killed_half_way():
    with multiprocessing.get_context("fork").Pool(6) as pool:
        pool.map(write_many, range(6))
    killed = f"""
import os, sqlite3
database = sqlite3.connect({str(Cache().path)!r})
database.execute("PRAGMA cache_size = 1")
database.execute("UPDATE measurements SET first = zeroblob(100000)")
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", killed], check=False).returncode == -9
    assert list(Cache().read(H100).values()) == [FOUND] * 120


@pytest.mark.gpu
def test_a_calibrated_trace_is_exact(memplan_cli, write_script):
    script = write_script("""
        model = nn.Sequential(nn.Conv2d(3, 72, 5), nn.BatchNorm2d(72), nn.Conv2d(72, 40, 3, 2), nn.Flatten(2), nn.GRU(900, 70)).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(torch.randn(24, 3, 65, 65, device="cuda"))[0].sort()[0].mean().backward()
            optimizer.step()
        print(torch.cuda.memory_stats()["requested_bytes.all.peak"])
    """)
    real = int(subprocess.check_output([sys.executable, script], env=os.environ))
    memplan_cli("calibrate", script, json_report=False)
    report = memplan_cli("trace", script).report
    assert (report["peak_requested"], report["ops"]["estimated"]) == (real, 0)


@pytest.mark.gpu
def test_calibrating_with_no_script_measures_the_profile(memplan_cli):
    assert "TFLOP/s" in memplan_cli("calibrate", json_report=False).stdout
    (gpu,) = Cache().profiles()
    assert (gpu.device_name, gpu.total_memory) == (torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1])
    assert 200 << 20 < gpu.context < 2 << 30
    assert 1 < gpu.host_microseconds_per_op < 200
