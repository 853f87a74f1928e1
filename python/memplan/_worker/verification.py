"""The worker behind `memplan verify`: really trains a few steps, and notes samples of what they compute."""

from __future__ import annotations

import json
import os
import random
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from memplan._job import Job
from memplan._process import Channel
from memplan._run import start_cuda
from memplan._run_script import run_as_main
from memplan._worker import overlay_calls
from memplan._worker.overlay import Overlay
from memplan.errors import MemplanError

if TYPE_CHECKING:
    from memplan._worker.sampling import Sampler


def _finish(job: Job, outcome: dict[str, Any]) -> NoReturn:
    job.findings.write_text(json.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)


def _prepare(job: Job, details: dict[str, Any], steps: int) -> Sampler:
    start_cuda(details["plan"] if details["planned"] and not details["blocks"] else None)
    import numpy as np
    import torch

    from memplan._worker import checkpoints
    from memplan._worker.sampling import Sampler

    # A few steps must not replace the user's checkpoints.
    overlay = Overlay(job.diverted, job.made_folders)
    overlay_calls.install(overlay)
    checkpoints.install(overlay)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return Sampler(details["plan"], details["planned"], details["blocks"], steps, lambda found: _finish(job, found))


def main(_: Channel, folder: str) -> None:
    job = Job(Path(folder))
    settings, details = job.request()
    try:
        sampler = _prepare(job, details, settings.steps or 1)
        try:
            run_as_main(details["argv"])
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        _finish(job, sampler.findings())
    except BaseException as error:
        is_out_of_memory = type(error).__name__ == "OutOfMemoryError"
        if not is_out_of_memory and not isinstance(error, MemplanError):
            traceback.print_exc()
        _finish(
            job, {"error": str(error).partition("\n")[0] or type(error).__name__, "out_of_memory": is_out_of_memory}
        )
