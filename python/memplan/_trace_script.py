"""Traces a script in a worker process."""

from __future__ import annotations

import dataclasses
import json
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from memplan import _core, errors
from memplan._job import Job
from memplan._predict import build_report
from memplan._process import TRACER_ENVIRONMENT, Worker
from memplan._run_script import check_script
from memplan._settings import Settings
from memplan.report import Report

_FIRST_PROGRESS_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Traced:
    trace: _core.Trace
    unmeasured: list[str]
    libraries: list[str]
    survey: dict[str, Any] | None

    @staticmethod
    def collect(job: Job, status: int) -> Traced:
        """Raises what went wrong, if the worker left no trace."""
        if job.trace.exists():
            return Traced(
                _core.Trace.decode(job.trace.read_bytes()),
                job.unmeasured.read_text().splitlines(),
                *json.loads(job.findings.read_text()),
            )
        if job.error.exists():
            kind, message = json.loads(job.error.read_text())
            raise getattr(errors, kind)(message)
        if status in (-signal.SIGSEGV, -signal.SIGBUS):
            raise errors.ScriptFailed(
                f"the script crashed with {signal.Signals(-status).name}. A traced tensor has no data, so code that "
                "reads its data_ptr() crashes: wrap that code in torch.library.custom_op, with register_fake"
            )
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise errors.ScriptFailed(f"the script's process {ending} before the trace was complete")

    def report(self, settings: Settings, plan: dict[str, Any] | None = None) -> Report:
        """A plan brings its own allocator and cap, unless the settings have them."""
        allocator, budget = self.trace.properties["allocator"], settings.budget
        if plan is None:
            return build_report(self.trace, settings.gpu, allocator, budget, settings.assumptions)
        cap = plan["cap"] if budget in (None, plan["budget"]) else budget
        allocator = plan["allocator"] if settings.allocator is None else allocator
        self.trace.properties = {"allocator": allocator}
        return build_report(self.trace, settings.gpu, allocator, cap, settings.assumptions, plan["predicted"])


def trace_script(
    script: Path,
    arguments: Sequence[str],
    settings: Settings,
    tell: Callable[[str], None],
    plan: dict[str, Any] | None = None,
) -> Traced:
    check_script(script)
    with (
        Job.create(settings, argv=[str(script), *arguments], plan=plan) as job,
        Worker("script", str(job.folder), environment=TRACER_ENVIRONMENT) as worker,
    ):
        start, pause = time.monotonic(), _FIRST_PROGRESS_SECONDS
        while (status := worker.wait(pause)) is None:
            steps = job.progress.stat().st_size if job.progress.exists() else 0
            planned = f" of {settings.steps}" if settings.steps else ""
            tell(f"tracing: {steps}{planned} steps done after {time.monotonic() - start:.0f} s")
            pause = min(pause + 5, 60)
        return Traced.collect(job, status)
