"""Runs a job for a few more steps, and prints its peak and its step time: python timed.py NAME"""

from __future__ import annotations

import itertools
import json
import statistics
import sys

import held_out
import stacks
import torch
import turns
import unfitted
import workloads
from jobs import Job

WARM_UP, TIMED = 2, 2
WORKLOADS = workloads.WORKLOADS | held_out.WORKLOADS | unfitted.WORKLOADS | stacks.WORKLOADS


def seconds_per_step(job: Job) -> float:
    # cuDNN builds a kernel when it first meets each shape, and a plan predicts the heaviest step.
    varies = job.steps > 3
    job.timed_steps(job.steps if varies else WARM_UP)
    rounds = []
    for _ in range(turns.rounds):
        with turns.alone():
            rounds.append(job.timed_steps(job.steps if varies else TIMED))
    if varies:
        return max(map(statistics.median, zip(*rounds, strict=True)))
    return statistics.median(itertools.chain(*rounds))


if __name__ == "__main__":
    torch.manual_seed(0)
    job = WORKLOADS[sys.argv[1]]()
    # A trainer's own loop is not timed.
    seconds = seconds_per_step(job) if isinstance(job, Job) else None
    if seconds is None:
        job.run()
    print(json.dumps({"peak_reserved": torch.cuda.max_memory_reserved(), "seconds_per_step": seconds}))
