"""Runs a job for a few more steps, and prints its peak and its step time: python timed.py NAME"""

from __future__ import annotations

import json
import statistics
import sys

import held_out
import torch
import turns
import unfitted
import workloads

WARM_UP, TIMED = 2, 5

if __name__ == "__main__":
    torch.manual_seed(0)
    job = (workloads.WORKLOADS | held_out.WORKLOADS | unfitted.WORKLOADS)[sys.argv[1]]()
    # cuDNN builds a kernel when it first meets each shape, and a plan predicts the heaviest step.
    varies = job.steps > TIMED
    job.timed_steps(job.steps if varies else WARM_UP)
    with turns.alone():
        seconds = job.timed_steps(job.steps if varies else TIMED)
    typical = max(seconds) if varies else statistics.median(seconds)
    print(json.dumps({"peak_reserved": torch.cuda.max_memory_reserved(), "seconds_per_step": typical}))
