"""The warm worker. It imports the libraries once, and then forks for each job, so that no job sees another."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from pathlib import Path

from memplan._base.processes import Channel
from memplan._formats.job import TraceJob
from memplan._formats.job_folder import JobFolder
from memplan._formats.messages import JobEnded, RunJob
from memplan._worker.programs import module_of, run_program
from memplan._worker.session import Session, take_over


def _catch_up(job: TraceJob) -> None:
    assert job.caller is not None
    os.chdir(job.caller.folder)
    os.environ.clear()
    os.environ.update(job.caller.environment)
    sys.path[:] = job.caller.path or sys.path
    # Optimizers import dynamo at their first step. The job itself meets and reports an import that fails here.
    for name in ("torch._dynamo", *job.caller.modules, module_of(job.program)):
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _serve(folder: JobFolder) -> int:
    session = Session(folder)
    take_over(session.job.settings.gpu)
    _catch_up(session.job)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        if session.job.quiet:
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        session.run(run_program)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main(channel: Channel) -> None:
    with contextlib.suppress(EOFError):
        while True:
            channel.send(JobEnded(_serve(JobFolder(Path(channel.receive(RunJob).folder)))))
