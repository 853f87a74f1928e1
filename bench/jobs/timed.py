"""Runs a recorded job for a few more steps, and prints its peak and its step time: python timed.py NAME"""

from __future__ import annotations

import json
import statistics
import sys

import held_out
import torch
import workloads

WARM_UP = 2

if __name__ == "__main__":
    torch.manual_seed(0)
    job = (workloads.WORKLOADS | held_out.WORKLOADS)[sys.argv[1]]()
    seconds = job.timed_steps(max(job.steps, WARM_UP + 3))
    # A plan predicts its heaviest step.
    typical = (max if job.steps > WARM_UP + 3 else statistics.median)(seconds[WARM_UP:])
    print(json.dumps({"peak_reserved": torch.cuda.max_memory_reserved(), "seconds_per_step": typical}))
