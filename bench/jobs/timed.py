"""Runs a recorded job for a few more steps, and prints its peak and its step time: python timed.py NAME"""

from __future__ import annotations

import json
import statistics
import sys

import held_out
import torch
import workloads

WARM_UP, TIMED = 2, 3

if __name__ == "__main__":
    torch.manual_seed(0)
    job = (workloads.WORKLOADS | held_out.WORKLOADS)[sys.argv[1]]()
    if job.steps > WARM_UP + TIMED:
        # Its shapes vary. cuDNN builds a kernel when it first meets each, and a plan predicts the heaviest step.
        typical = max(job.timed_steps(2 * job.steps)[job.steps :])
    else:
        typical = statistics.median(job.timed_steps(WARM_UP + TIMED)[WARM_UP:])
    print(json.dumps({"peak_reserved": torch.cuda.max_memory_reserved(), "seconds_per_step": typical}))
