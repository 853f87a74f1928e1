"""memplan.trace: traces a step in a warm worker, so that the caller's process stays as it is."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable

import torch

from memplan._build_check import check_torch
from memplan._job import Job
from memplan._process import TRACER_ENVIRONMENT, Worker
from memplan._settings import DEFAULT_STEPS, Settings
from memplan._trace_script import Traced
from memplan._transfer import pack
from memplan.errors import BadInput
from memplan.report import Report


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


def trace(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
    step: Callable[..., object],
    *,
    gpu: str | None = None,
    budget: str | int | None = None,
    allocator: str | None = None,
    steps: int = DEFAULT_STEPS,
    routing: str = "balanced",
) -> Report:
    """Predicts the GPU memory of calling `step` for `steps` training steps.

    `step` takes (), (model) or (model, optimizer), and runs the forward pass, the backward pass and the update.
    The model may be on the meta device, the CPU or a GPU. It is copied without its weights, and stays untouched.
    The other arguments are those of `memplan trace`.
    """
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not callable(step):
        raise BadInput(f"step must be a function that runs one training step, not {type(step).__name__}")
    check_torch()
    settings = Settings.parse(gpu, budget, allocator, steps, routing)
    if settings.steps is None:
        raise BadInput("steps='all' is for scripts: give a number")
    payload, modules = pack(model, optimizer, step)
    environment = {**os.environ, **TRACER_ENVIRONMENT}
    with Job.create(
        settings, modules=modules, path=list(map(str, sys.path)), folder=os.getcwd(), environment=environment
    ) as job:
        job.payload.write_bytes(payload)
        return Traced.collect(job, _warm_worker.run(job)).report(settings)
