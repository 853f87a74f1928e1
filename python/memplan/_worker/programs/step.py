"""Runs the step that `memplan.trace` or `memplan.plan` was given."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable

import torch

from memplan._base.errors import BadInput
from memplan._formats.job import StepProgram
from memplan._native import _tracer
from memplan._torch.parcel import Parcel, StorageSpec, unpack
from memplan._worker.device.identities import paused
from memplan._worker.device.tensors import blank_storage, zero_pages
from memplan._worker.programs.relocation import Relocation
from memplan._worker.proof.observer import name_initial_values
from memplan._worker.session import Session


def open_parcel(session: Session, weights_on_host: bool) -> Parcel:
    """With `weights_on_host`, the large weights of a model that was not on a GPU stay off it until it is moved."""

    def make_storage(spec: StorageSpec) -> torch.UntypedStorage:
        if spec.contents is not None:
            values = torch.frombuffer(spec.contents, dtype=torch.uint8)
            return values.to("cuda" if spec.on_gpu else "cpu", copy=True).untyped_storage()
        if weights_on_host and spec.moves_with_model:
            return zero_pages(spec.size)
        return blank_storage(spec.size, spec.on_gpu, spec.is_float)

    parcel = unpack(session.folder.payload.read_bytes(), make_storage)
    parcel.switches.apply()
    return parcel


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


def run(session: Session, _: StepProgram) -> None:
    executor = session.executor
    loader = executor.loader if executor else None
    parcel = open_parcel(session, weights_on_host=loader is not None)
    # The loop below counts the steps, so nothing has to stop it.
    session.training.limit = None
    if loader and parcel.home.type != "cuda":
        # The run with no plan has no such copies, and they would shift the identities of its batches.
        with paused():
            loader.move(parcel.model, torch.device("cuda"))
    session.training.adopt(parcel.model)
    if session.job.observes:
        name_initial_values(parcel.model)
    step = _bound_step(parcel)
    if executor:
        if parcel.optimizer:
            executor.watch(parcel.optimizer)
        name = executor.name_for(parcel.model)
        assert name
        executor.adopt(parcel.model, name)
    with Relocation(parcel.home) if parcel.home != torch.device("cuda:0") else contextlib.nullcontext():
        for _step in range(session.job.settings.steps or 1):
            _run_step(session, parcel, step)
    # Finishing here keeps the model alive, so that its tensors are labelled and not yet freed.
    session.finish()
