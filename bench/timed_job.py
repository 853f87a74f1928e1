"""What speed.py runs: python timed_job.py traced|peer JOB STEPS [LAYERS]. It prints one line of JSON."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent / "jobs"))
import jobs
import workloads


def build(name: str, layers: int) -> jobs.Job:
    if name != "llama_70b":
        return workloads.WORKLOADS[name]()
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_hidden_layers": layers}
    model = jobs.causal_lm("llama", torch.bfloat16, **workloads.LLAMA_8B | sizes)
    return jobs.Job(model, jobs.adamw(model), jobs.tokens(1, 4096))


def under_mem_tracker(name: str, steps: int) -> list[float]:
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    jobs.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    with FakeTensorMode(allow_non_fake_inputs=True):
        job, tracker = build(name, 0), MemTracker()
        tracker.track_external(job.model, job.optimizer)
        with tracker:
            return job.timed_steps(steps, tracker.reset_mod_stats)


def resident_mib() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


if __name__ == "__main__":
    how, name, steps, layers = sys.argv[1], sys.argv[2], int(sys.argv[3]), int([*sys.argv, "0"][4])
    times = under_mem_tracker(name, steps) if how == "peer" else build(name, layers).timed_steps(steps)
    print(json.dumps({"steps": times, "resident_mib": resident_mib()}))
