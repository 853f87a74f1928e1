"""A worker that keeps its imports, and traces job after job."""

from __future__ import annotations

import atexit
import os
import threading
from typing import Any

from memplan._job import Job
from memplan._process import TRACER_ENVIRONMENT, Worker
from memplan._settings import Settings
from memplan._trace_script import Traced


class _WarmWorker:
    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self.close)

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._worker: Worker | None = None

    def run(self, job: Job) -> int:
        """The exit status of the process that ran the job."""
        with self._lock:
            if self._worker and self._worker.wait(0) is not None:
                self.close()
            worker = self._worker = self._worker or Worker("server", environment=TRACER_ENVIRONMENT)
            try:
                worker.channel.send(str(job.folder))
                return int(worker.channel.receive())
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


def trace_warm(settings: Settings, payload: bytes = b"", **details: Any) -> Traced:
    with Job.create(settings, folder=os.getcwd(), environment={**os.environ, **TRACER_ENVIRONMENT}, **details) as job:
        job.payload.write_bytes(payload)
        return Traced.collect(job, _warm_worker.run(job))
