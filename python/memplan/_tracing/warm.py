"""Traces in a worker that stays alive between jobs, so that only the first one waits for torch to be imported."""

from __future__ import annotations

import atexit
import dataclasses
import os
import threading
from collections.abc import Sequence

from memplan._base.processes import Child
from memplan._formats.job import Caller, Program, Rank, Settings, TraceJob
from memplan._formats.job_folder import JobFolder
from memplan._formats.messages import JobEnded, Role, RunJob
from memplan._formats.plan import PlanData
from memplan._formats.survey import SurveyRequest
from memplan._tracing.traced import TRACER_ENVIRONMENT, Traced


class _WarmWorker:
    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self.close)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._worker: Child | None = None

    def run(self, folder: JobFolder) -> int:
        """Returns the exit status of the process that ran the job."""
        with self._lock:
            if self._worker and self._worker.wait(0) is not None:
                self.close()
            worker = self._worker = self._worker or Child(Role.WARM_TRACER, environment=TRACER_ENVIRONMENT)
            try:
                worker.channel.send(RunJob(str(folder.path)))
                return worker.channel.receive(JobEnded).status
            except (EOFError, ConnectionError):
                status = worker.wait(5) or 1
                self.close()
                return status
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


_warm_worker = _WarmWorker()


@dataclasses.dataclass(frozen=True)
class WarmTracer:
    """What the traces of one command or call have in common."""

    settings: Settings
    modules: Sequence[str]  # for the worker to keep imported
    payload: bytes = b""  # a pickled model
    path: list[str] | None = None  # the sys.path under which it was pickled
    subject: str = "the script"  # what errors call the program
    assumptions: Sequence[str] = ()  # added to each trace's
    quiet: bool = True
    observes: bool = False  # for the proof of a plan

    def trace(
        self,
        program: Program,
        *,
        survey: SurveyRequest | None = None,
        plan: PlanData | None = None,
        rank: Rank | None = None,
    ) -> Traced:
        environment = {**os.environ, **TRACER_ENVIRONMENT}
        job = TraceJob(
            settings=self.settings,
            program=program,
            survey=survey,
            plan=plan,
            rank=rank,
            observes=self.observes,
            quiet=self.quiet,
            subject=self.subject,
            caller=Caller(folder=os.getcwd(), environment=environment, path=self.path, modules=list(self.modules)),
        )
        with JobFolder.create(job) as folder:
            folder.payload.write_bytes(self.payload)
            traced = Traced.collect(job, folder, _warm_worker.run(folder))
        traced.trace.assumptions = [*self.assumptions, *traced.trace.assumptions]
        return traced
