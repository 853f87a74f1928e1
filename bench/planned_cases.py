"""Times plans beside an expert's tuning, on a GPU.

python bench/planned_cases.py plan FOLDER GPU [CASE...]    needs no GPU; also times `plan` against `trace`
python bench/planned_cases.py run FOLDER [CASE...]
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
from typing import Any, NamedTuple

from fresh_processes import fresh_processes

JOBS = Path(__file__).parent / "jobs"


class Case(NamedTuple):
    job: str  # a script of JOBS, and its arguments
    options: str  # of `plan`
    peers: tuple[str, ...]  # the best found by hand in the same budget, and the same with no budget


def _llama(shape: str, budget: int, *options: str, peers: tuple[str, ...]) -> Case:
    """A peer is given as its script and its arguments, without the shape."""
    whole = tuple(peer.replace(" ", f" {shape} ", 1) for peer in peers)
    return Case(f"baselines {shape} plain", " ".join([f"--budget={budget}GiB", *options]), whole)


CASES = {
    "A-eager": _llama("3b 2 4096", 40, peers=("baselines tuned:10 40", "baselines plain")),
    "B-eager": _llama("1b 1 16384", 16, peers=("baselines tuned:14 16", "baselines plain")),
    "C-eager": _llama("8b 2 4096", 24, peers=("baselines fsdp_offload 24", "baselines checkpoint")),
    "A": _llama("3b 2 4096", 40, "--compile", peers=("fused_baselines compiled 0 40",)),
    "A30": _llama("3b 2 4096", 30, "--compile", peers=("fused_baselines liger 12 30",)),
    "B": _llama("1b 1 16384", 16, "--compile", peers=("fused_baselines liger 8 16", "fused_baselines liger 0")),
    "C": _llama("8b 2 4096", 24, "--compile", peers=("fused_baselines liger 2",)),
    "D": Case("qlora 81920 plain", "--budget=24GiB --host-budget=96GiB", ()),
    "D128": Case("qlora 131072 plain", "--budget=24GiB --host-budget=96GiB", ()),
    "E": Case("qlora 8192 plain", "--budget=12GiB", ("qlora 8192 checkpoint 12",)),
}


def command_of(job: str) -> list[str]:
    script, *arguments = job.split()
    return [str(JOBS / f"{script}.py"), *arguments]


def timed_memplan(*arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "memplan", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return time.perf_counter() - start, done.stdout.partition("\n")[0] or done.stderr[-1000:]


def plan(folder: Path, gpu: str, name: str) -> None:
    case, shared = CASES[name], [f"--gpu={gpu}", "--steps=3", *command_of(CASES[name].job)]
    planning, verdict = timed_memplan("plan", "-o", folder / f"{name}.json", *case.options.split(), *shared)
    tracing, _ = timed_memplan("trace", *shared)
    print(f"{name}: planned in {planning:.1f} s, {planning / tracing:.2f} times a trace. {verdict}", flush=True)


def run_one(plan: Path | None, job: str) -> dict[str, Any]:
    from memplan._base.scripts import run_as_main
    from memplan._executor.startup import run_planned

    start = time.perf_counter()
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run_planned(plan, command_of(job)) if plan else run_as_main(command_of(job))
    except Exception as error:
        return {"error": repr(error)[:400]}
    return json.loads(output.getvalue().splitlines()[-1]) | {"seconds_in_all": round(time.perf_counter() - start)}


def run(folder: Path, name: str) -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    with fresh_processes(1) as pool:
        print(name, "planned", pool.submit(run_one, folder / f"{name}.json", CASES[name].job).result(), flush=True)
        for peer in CASES[name].peers:
            print(name, "by hand", pool.submit(run_one, None, peer).result(), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "plan":
        for each in sys.argv[4:] or CASES:
            plan(Path(sys.argv[2]), sys.argv[3], each)
    else:
        for each in sys.argv[3:] or CASES:
            run(Path(sys.argv[2]), each)
