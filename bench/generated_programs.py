"""Runs generated training programs under every measure, and lists those that a plan changed.

python bench/generated_programs.py --programs 2000 --jobs 8 --device cpu --seed 0
python bench/generated_programs.py --show 17     prints one program's habits, and runs it again
"""

from __future__ import annotations

import argparse
import faulthandler
import functools
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from generated.measures import MEASURES
from generated.program import Program
from generated.trial import Trial, table, trials_of


def run_seed(device: str, measures: list[str] | None, seed: int) -> list[Trial]:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    faulthandler.enable()
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True, warn_only=True)
    return trials_of(Program.draw(seed), torch.device(device), measures)


class Child(threading.local):
    """A process for each thread, so that one that dies is known by its seed and the others go on."""

    pool: ProcessPoolExecutor | None = None

    def _try(self, device: str, measures: list[str] | None, seed: int) -> list[Trial] | None:
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(run_seed, device, measures, seed).result()
        except BrokenProcessPool:
            self.pool = None
            return None

    def run(self, device: str, measures: list[str] | None, seed: int) -> list[Trial]:
        if (trials := self._try(device, measures, seed)) is not None:
            return trials
        # torch 2.11 itself crashes on a hook for a tensor that was written through a view.
        if self._try(device, [], seed) is None:
            return [Trial(Program.draw(seed), (), "invalid", "its process dies with no plan")]
        return [Trial(Program.draw(seed), ("unknown",), "crashed", "its process died, perhaps of an earlier seed")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="that of the first program; the others count on from it")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, help="only the runs that have one of these")
    parser.add_argument("--show", type=int, metavar="SEED")
    options = parser.parse_args()
    trials: list[Trial] = []
    if options.show is not None:
        print(Program.draw(options.show), Program.draw(options.show).source(), sep="\n\n")
        trials = run_seed(options.device, options.measures, options.show)
        for trial in trials:
            print(trial, *([trial.detail] if trial.verdict in ("crashed", "invalid") else []), sep="\n")
    else:
        with ThreadPoolExecutor(options.jobs) as threads:
            seeds = range(options.seed, options.seed + options.programs)
            for found in threads.map(functools.partial(Child().run, options.device, options.measures), seeds):
                trials += found
                for failure in (trial for trial in found if trial.is_failure):
                    print(failure, flush=True)
    print(table(trials))
    return int(any(trial.is_failure for trial in trials))


if __name__ == "__main__":
    sys.exit(main())
