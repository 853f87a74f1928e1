"""The warm worker: imports once, then forks for each job so that none sees another."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from memplan import _tracer
from memplan._job import Job
from memplan._process import Channel
from memplan._transfer import Parcel, unpack
from memplan._worker.relocation import Relocation
from memplan._worker.script import trace_script
from memplan._worker.session import Session, take_over
from memplan.errors import BadInput


def _bound_step(parcel: Parcel) -> Callable[[], object]:
    signature = inspect.signature(parcel.step)
    for arguments in ((), (parcel.model,), (parcel.model, parcel.optimizer)):
        with contextlib.suppress(TypeError):
            signature.bind(*arguments)
            return functools.partial(parcel.step, *arguments)
    raise BadInput(f"step must take (), (model) or (model, optimizer), not {signature}")


def _run_step(session: Session, parcel: Parcel, step: Callable[[], object]) -> None:
    training = session.training
    steps, backward_passes = training.steps, training.backward_passes
    loss = step()
    if training.backward_passes == backward_passes and isinstance(loss, torch.Tensor) and loss.requires_grad:
        _tracer.assume("The step only returned a loss, so the backward pass, the update and zero_grad were added.")
        loss.sum().backward() if loss.dim() else loss.backward()
        if parcel.optimizer:
            parcel.optimizer.step()
        (parcel.optimizer or parcel.model).zero_grad()
    if training.steps == steps:
        if parcel.optimizer:
            _tracer.assume("Some calls of the step made no optimizer update.")
        training.end_step()


def _train(session: Session, job: Job, steps: int) -> None:
    executor = session.executor
    loader = executor.loader if executor else None
    parcel = unpack(job.payload.read_bytes(), weights_on_host=loader is not None)
    parcel.switches.apply()
    session.training.limit = None
    if loader and parcel.home.type != "cuda":
        loader.move(parcel.model, torch.device("cuda"))
    session.training.adopt(parcel.model)
    step = _bound_step(parcel)
    if executor:
        if parcel.optimizer:
            executor.watch(parcel.optimizer)
        name = executor.name_for(parcel.model)
        assert name
        executor.adopt(parcel.model, name)
    with Relocation(parcel.home) if parcel.home != torch.device("cuda:0") else contextlib.nullcontext():
        for _ in range(steps):
            _run_step(session, parcel, step)
    session.finish()


def _prepare(details: dict[str, Any]) -> None:
    os.chdir(details["folder"])
    os.environ.clear()
    os.environ.update(details["environment"])
    sys.path[:] = details.get("path", sys.path)
    # Optimizers import dynamo at their first step. The job itself reports a module that fails.
    for name in ("torch._dynamo", *details["modules"]):
        with contextlib.suppress(Exception):
            importlib.import_module(name)


def _work(job: Job, details: dict[str, Any], steps: int | None, session: Session) -> None:
    if details.get("quiet"):
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    if "argv" in details:
        trace_script(session, details["argv"])
    elif "sharded" in details:
        from memplan._worker import sharded_jobs

        sharded_jobs.run(session, job, details)
    else:
        _train(session, job, steps or 1)


def _serve(job: Job) -> int:
    settings, details = job.request()
    take_over(settings.gpu)
    _prepare(details)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child == 0:
        Session(job, settings).run(functools.partial(_work, job, details, settings.steps), traceback_in_error=True)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def main(channel: Channel) -> None:
    with contextlib.suppress(EOFError):
        while True:
            channel.send(_serve(Job(Path(channel.receive()))))
