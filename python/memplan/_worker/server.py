"""The warm worker. It imports the libraries once, and then forks for each job, so that no job sees another."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

from memplan._base.errors import MemplanError
from memplan._base.processes import Channel
from memplan._formats.job import Caller
from memplan._formats.job_folder import JobFolder
from memplan._formats.messages import JobEnded, RunJob
from memplan._worker import sandbox
from memplan._worker.programs import module_of, run_program

before_threads = sandbox.prepare


def _catch_up(caller: Caller) -> None:
    os.chdir(caller.folder)
    os.environ.clear()
    os.environ.update(caller.environment)
    sys.path[:] = caller.path or sys.path


class _Server:
    def __init__(self, home: Path) -> None:
        """`home` holds the folders of all jobs."""
        self._home = home
        self._tried: set[str] = set()
        # The view in which the imports ran. A library may need what it wrote there, so each job starts from it.
        self._imports: JobFolder | None = None

    def _import(self, modules: list[str]) -> None:
        if not (wanted := [name for name in modules if name not in self._tried]):
            return
        folder = JobFolder(Path(tempfile.mkdtemp(dir=self._home)))
        # The job itself meets and reports an import or a sandbox that fails here.
        with contextlib.suppress(MemplanError), sandbox.visit(folder, self._imports, self._home):
            self._imports = folder
            self._tried.update(wanted)
            for name in wanted:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)

    def serve(self, folder: JobFolder) -> int:
        # It imports torch, which starts threads.
        from memplan._worker.session import Session, take_over

        session = Session(folder)
        job = session.job
        assert job.caller is not None
        take_over(job.settings.gpu)
        _catch_up(job.caller)
        # Optimizers import dynamo at their first step.
        self._import(["torch._dynamo", *job.caller.modules, module_of(job.program)])
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            if job.quiet:
                for descriptor in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            session.run(run_program, self._imports)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main(channel: Channel, home: str) -> None:
    server = _Server(Path(home))
    with contextlib.suppress(EOFError):
        while True:
            channel.send(JobEnded(server.serve(JobFolder(Path(channel.receive(RunJob).folder)))))
