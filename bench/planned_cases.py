"""Times a plan beside an expert's tuning, on a GPU.

python bench/planned_cases.py plan FOLDER    needs no GPU; also times `plan` against `trace`
python bench/planned_cases.py run FOLDER
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from fresh_processes import fresh_processes

SCRIPT = str(Path(__file__).parent / "jobs/baselines.py")
# The job, its budget in GiB, the best method found by hand, and the method with no budget.
CASES = {
    "A": ("3b 2 4096", 40, "tuned:10", "plain"),
    "B": ("1b 1 16384", 16, "tuned:14", "plain"),
    "C": ("8b 2 4096", 24, "fsdp_offload", "checkpoint"),
}


def seconds_of(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "memplan", *map(str, arguments)], capture_output=True, check=False)
    return time.perf_counter() - start


def plan(folder: Path) -> None:
    for name, (job, budget, _, _) in CASES.items():
        rest = ["--gpu", "h100", "--budget", f"{budget}GiB", SCRIPT, *job.split(), "plain"]
        planning, tracing = seconds_of("plan", "-o", folder / f"{name}.json", *rest), seconds_of("trace", *rest)
        print(f"{name}: planned in {planning:.1f} s, {planning / tracing:.2f} times a trace", flush=True)


def run_one(plan: Path | None, arguments: list[str]) -> dict[str, Any]:
    from memplan._base.scripts import run_as_main
    from memplan._executor.startup import run_planned

    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_planned(plan, [SCRIPT, *arguments]) if plan else run_as_main([SCRIPT, *arguments])
    return json.loads(output.getvalue().splitlines()[-1])


def run(folder: Path) -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    with fresh_processes(1) as pool:
        for name, (job, budget, tuned, unlimited) in CASES.items():
            runs = (folder / f"{name}.json", ["plain"]), (None, [unlimited]), (None, [tuned, str(budget)])
            for plan, method in runs:
                found = pool.submit(run_one, plan, [*job.split(), *method]).result()
                print(name, "planned" if plan else "by hand", found, flush=True)


if __name__ == "__main__":
    {"plan": plan, "run": run}[sys.argv[1]](Path(sys.argv[2]))
