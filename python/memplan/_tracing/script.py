"""Traces a script in a new worker process."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from memplan._base.processes import Child
from memplan._base.scripts import check_script
from memplan._formats.job import ScriptProgram, Settings, TraceJob
from memplan._formats.job_folder import JobFolder
from memplan._formats.messages import Role
from memplan._formats.plan import PlanData
from memplan._tracing.traced import TRACER_ENVIRONMENT, Traced

_FIRST_PROGRESS_SECONDS = 10


def trace_script(
    script: Path,
    arguments: Sequence[str],
    settings: Settings,
    tell: Callable[[str], None],
    plan: PlanData | None = None,
    observes: bool = False,
    keep_files: bool = False,
) -> Traced:
    """`tell` is given a line of progress now and then."""
    check_script(script)
    job = TraceJob(settings=settings, program=ScriptProgram([str(script), *arguments]), plan=plan, observes=observes)
    with (
        JobFolder.create(job) as folder,
        Child(Role.TRACER, str(folder.path), environment=TRACER_ENVIRONMENT) as worker,
    ):
        start, pause = time.monotonic(), _FIRST_PROGRESS_SECONDS
        while (status := worker.wait(pause)) is None:
            steps = folder.progress.stat().st_size if folder.progress.exists() else 0
            planned = f" of {settings.steps}" if settings.steps else ""
            tell(f"tracing: {steps}{planned} steps done after {time.monotonic() - start:.0f} s")
            pause = min(pause + 5, 60)
        # The script's children must not go on writing while its files are read.
        worker.close()
        return Traced.collect(job, folder, status, keep_files)
