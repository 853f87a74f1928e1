"""The tracer against what an H100 did under torch 2.11."""

import collections
import json
import lzma
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
pytestmark = pytest.mark.skipif(not torch.__version__.startswith("2.11."), reason="recorded under torch 2.11")

# Calls in footprints.xz that the rules do not reproduce. Any other miss is a regression.
KNOWN_MISSES = json.loads((DATA / "known_rule_misses.json").read_text())
JOBS = json.loads((DATA / "peaks.json").read_text())["workloads"]
HELD_OUT = json.loads((DATA / "held_out_peaks.json").read_text())["workloads"]


def test_rules_reproduce_the_measured_footprints():
    program = f"""
import json, pathlib, check_rules
rows = [row for row in check_rules.compare([pathlib.Path({str(DATA / "footprints.xz")!r})]) if not row.is_estimate]
print(json.dumps([len(rows), [row.op for row in rows if not row.is_exact]]))
"""
    ruled, misses = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "bench"))
    assert ruled > 22000 and collections.Counter(misses) == KNOWN_MISSES


def test_attention_takes_the_backend_that_the_gpu_took(memplan_cli):
    outcome = memplan_cli("trace", "--gpu", "h100", ROOT / "bench/attention_choices.py")
    assert outcome.stdout.splitlines()[0] == (DATA / "attention_choices.txt").read_text().strip()


@pytest.mark.libraries
@pytest.mark.parametrize("job", JOBS)
def test_a_calibrated_job_is_exact(memplan_cli, job):
    Path("cache.json").write_bytes(lzma.decompress((DATA / "calibrated_cache.json.xz").read_bytes()))
    memplan_cli("cache", "import", "cache.json", json_report=False)
    report = memplan_cli("trace", "--gpu", "h100", ROOT / "bench/jobs/workloads.py", job).report
    assert report["peak_requested"] == JOBS[job]["default"]["peak_requested"]
    assert report["peak_reserved"] == pytest.approx(JOBS[job]["default"]["peak_reserved"], rel=0.005)
    assert report["ops"]["estimated"] == 0


@pytest.mark.libraries
@pytest.mark.parametrize("job", JOBS)
def test_a_jobs_peaks_are_predicted(memplan_cli, job):
    runs = JOBS[job]
    report = memplan_cli("trace", "--gpu", "h100", "--save-trace", "run", ROOT / "bench/jobs/workloads.py", job).report
    assert report["peak_allocated"] == pytest.approx(runs["default"]["peak_allocated"], rel=0.001)
    assert report["peak_reserved"] == pytest.approx(runs["default"]["peak_reserved"], rel=0.03)
    command = [sys.executable, "-m", "memplan", "replay", "--budget", str(runs["capped"]["cap"]), "run"]
    status = subprocess.run(command, capture_output=True, check=False).returncode
    assert status in ((1, 3) if runs["capped"]["out_of_memory"] else (0, 3))


@pytest.mark.libraries
@pytest.mark.parametrize("job", HELD_OUT)
def test_a_held_out_jobs_allocated_peak_is_predicted(memplan_cli, job):
    report = memplan_cli("trace", "--gpu", "h200", ROOT / "bench/jobs/held_out.py", job).report
    assert report["peak_allocated"] == pytest.approx(HELD_OUT[job]["default"]["peak_allocated"], rel=0.01)
