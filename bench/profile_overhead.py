"""What `memplan.profile` adds to a step, side by side on a GPU: python bench/profile_overhead.py [JOB]"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path

import memplan
import torch
from speed import check

sys.path.insert(0, str(Path(__file__).with_name("jobs")))
import workloads


def main(name: str = "llama_1b_bf16") -> bool:
    job = workloads.WORKLOADS[name]()
    plain, profiled, are_equal = [], [], True
    for _ in range(5):
        torch.cuda.reset_peak_memory_stats()
        with memplan.profile(job.model, job.optimizer) as profile:
            profiled += job.timed_steps(5)
        report, peaks = profile.report(), (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
        are_equal &= (report.peak_allocated, report.peak_reserved) == peaks
        plain += job.timed_steps(5)
    slowdown = 100 * (statistics.median(profiled) / statistics.median(plain) - 1)
    print(f"the peaks equal memory_stats: {are_equal}")
    return check("percent slower (at most 3)", slowdown, slowdown <= 3) and are_equal


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
