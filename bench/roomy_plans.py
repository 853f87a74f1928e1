"""Gives each job a budget of its own unplanned peak, and checks what the plan then costs.

python bench/roomy_plans.py plan FOLDER GPU [JOB...]    needs no GPU; says which plans have a measure
python bench/roomy_plans.py run FOLDER [JOB...]         times steps with the plan and without it, in turns
"""

from __future__ import annotations

import json
import os
import random
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fresh_processes import fresh_processes
from memplan._formats import codec
from memplan._formats.plan import PlanData
from planned_jobs import BUDGETS, SCRIPT

PAIRS, CAPPED_STEPS = 80, 8


def memplan(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "memplan", *map(str, arguments)], capture_output=True, check=True)


def plan(folder: Path, gpu: str, job: str) -> str:
    path, report, shared = (
        folder / f"{job}.json",
        folder / f"{job}.report",
        (f"--gpu={gpu}", "--steps=all", SCRIPT, job),
    )
    memplan("trace", "--json", report, *shared)
    memplan("plan", "--budget", json.loads(report.read_text())["peak_reserved"], "-o", path, *shared)
    made = codec.load(path, PlanData)
    return f"{job}: {', '.join(each.what for each in made.measures) if made.changes_the_run else 'no measure'}"


def cost_of(path: Path) -> str:
    """Two processes differ by more than a light plan costs, so one process takes turns."""
    sys.path.insert(0, str(SCRIPT.parent))
    import torch
    from memplan._executor.attach import limit_memory
    from memplan._executor.executor import Executor
    from timed import WORKLOADS

    loaded = codec.load(path, PlanData)
    lift_cap = limit_memory(loaded, torch.device("cuda", 0))
    job = WORKLOADS[path.stem]()

    def last_of(steps: int, is_planned: bool) -> float:
        """Both sides adopt the model, so that what that does to the host's caches counts for neither."""
        executor = Executor(loaded)
        executor.adopt(job.model, loaded.models[0].name)
        if not is_planned:
            executor.remove()
        seconds = job.timed_steps(steps)[-1]
        executor.remove()
        return seconds

    last_of(max(job.steps, CAPPED_STEPS), is_planned=True)
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    # The cap was predicted for a run from the start, and costs nothing unless it causes retries.
    lift_cap()
    # A host's speed changes within seconds, so the two sides of a pair are neighbours, and each goes first in turn.
    pairs = [{each: last_of(2, each) for each in (i % 2 == 0, i % 2 == 1)} for i in range(PAIRS)]
    costs = [pair[True] / pair[False] - 1 for pair in pairs]
    medians = statistics.quantiles((statistics.median(random.choices(costs, k=PAIRS)) for _ in range(1000)), n=20)
    return (
        f"{statistics.median(costs):+.1%} against no plan (90% interval {medians[0]:+.1%} to {medians[-1]:+.1%}), "
        f"and {retries} retries under its cap"
    )


if __name__ == "__main__":
    place = Path(sys.argv[2])
    if sys.argv[1] == "plan":
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            for line in threads.map(lambda job: plan(place, sys.argv[3], job), sys.argv[4:] or BUDGETS):
                print(line, flush=True)
    else:
        with fresh_processes(1, "torchvision", "timm") as pool:
            for each in [place / f"{job}.json" for job in sys.argv[3:]] or sorted(place.glob("*.json")):
                print(f"{each.stem}: {pool.submit(cost_of, each).result()}", flush=True)
