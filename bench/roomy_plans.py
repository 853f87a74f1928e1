"""Gives each job a budget of its own unplanned peak, and checks what the plan then costs.

python bench/roomy_plans.py plan FOLDER GPU [JOB...]    needs no GPU; says which plans have a measure
python bench/roomy_plans.py run FOLDER [JOB...]         times steps with the plan and without it, in turns
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fresh_processes import fresh_processes
from memplan._formats import codec
from memplan._formats.plan import PlanData
from planned_jobs import BUDGETS, SCRIPT

TURNS, STEPS_IN_TURN, CAPPED_STEPS = 40, 2, 8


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
    from memplan import Plan
    from timed import WORKLOADS

    job, loaded = WORKLOADS[path.stem](), Plan.load(path)

    def turn() -> float:
        job.timed_steps(1)  # applying a plan empties the allocator's cache
        return sum(job.timed_steps(STEPS_IN_TURN))

    with loaded.apply(job.model, job.optimizer):
        job.timed_steps(max(job.steps, CAPPED_STEPS))
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    # The cap was predicted for a run from the start, and costs nothing unless it causes retries.
    uncapped, ratios = Plan(loaded.to_dict() | {"cap": None}), []
    for _ in range(TURNS):
        with uncapped.apply(job.model, job.optimizer):
            planned = turn()
        ratios.append(planned / turn())
    return f"{statistics.median(ratios) - 1:+.1%} against no plan, and {retries} retries under its cap"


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
