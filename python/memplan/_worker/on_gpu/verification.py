"""The worker behind `memplan verify`: really trains a few steps, and keeps samples of what they compute."""

from __future__ import annotations

import functools
import os
import random
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from memplan._base.commands import Launch
from memplan._base.errors import MemplanError, Unsupported
from memplan._base.processes import Channel, decode_message, encode_message
from memplan._base.scripts import run_as_main, set_environment
from memplan._executor.startup import start_cuda
from memplan._formats.job import RunFailed, Samples, VerificationJob
from memplan._formats.job_folder import JobFolder
from memplan._torch.launchers import intercept_launches
from memplan._worker import adapters, children, sandbox

if TYPE_CHECKING:
    from memplan._worker.on_gpu.sampling import Sampler

before_threads = sandbox.prepare


def _finish(folder: JobFolder, outcome: Samples | RunFailed) -> NoReturn:
    folder.findings.write_bytes(encode_message(outcome))
    sys.stdout.flush()
    os._exit(0)


def _prepare(folder: JobFolder, job: VerificationJob) -> Sampler:
    # The plan's cap is for the whole model, so a model that is cut down runs without it.
    start_cuda(job.plan if job.is_planned and not job.layers else None)
    import numpy as np
    import torch

    from memplan._worker.on_gpu.sampling import Sampler

    # These few steps must not replace the user's checkpoints.
    view = sandbox.enter(folder)
    adapters.guard_files(view)
    children.reach_python_children(folder, None, view.resolve, lambda _: None)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    return Sampler(job, functools.partial(_finish, folder))


def _refuse_launch(launch: Launch) -> NoReturn:
    raise Unsupported(f"verify does not follow {launch.launcher}: give it the script that this starts, on one GPU")


def main(_: Channel, path: str) -> None:
    folder = JobFolder(Path(path))
    job = decode_message(folder.job.read_bytes(), VerificationJob)
    set_environment(job.program.environment)
    try:
        sampler = _prepare(folder, job)
        try:
            intercept_launches(_refuse_launch)
            run_as_main(job.program.argv)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        _finish(folder, sampler.samples())
    except BaseException as error:
        import torch

        out_of_memory = isinstance(error, torch.OutOfMemoryError)
        if not out_of_memory and not isinstance(error, MemplanError):
            traceback.print_exc()
        message = str(error).partition("\n")[0] or type(error).__name__
        _finish(folder, RunFailed(message=message, out_of_memory=out_of_memory))
