"""memplan.trace and memplan.plan: they trace a step in a warm worker, so that the caller's process stays as it is."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping

import torch

from memplan._build_check import check_torch
from memplan._plan import Plan
from memplan._planning import Limits, make_plan
from memplan._settings import DEFAULT_STEPS, Settings
from memplan._trace_script import Traced
from memplan._transfer import pack
from memplan._warm_worker import trace_warm
from memplan.errors import BadInput
from memplan.report import Report


def _tracer_for(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, step: Callable[..., object], settings: Settings
) -> Callable[..., Traced]:
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not callable(step):
        raise BadInput(f"step must be a function that runs one training step, not {type(step).__name__}")
    if settings.steps is None:
        raise BadInput("steps='all' is for scripts: give a number")
    check_torch()
    payload, modules = pack(model, optimizer, step)
    return functools.partial(trace_warm, settings, payload, modules=modules, path=list(map(str, sys.path)))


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
    settings = Settings.parse(gpu, budget, allocator, steps, routing)
    return _tracer_for(model, optimizer, step, settings)().report(settings)


def plan(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None,
    step: Callable[..., object],
    *,
    gpu: str | None = None,
    budget: str | int | None = None,
    host_budget: str | int | None = None,
    allocator: str | None = None,
    steps: int = DEFAULT_STEPS,
    routing: str = "balanced",
    exact: bool = False,
    micro_batches: bool = False,
    choices: Mapping[str, str] | None = None,
) -> Plan:
    """Finds the fastest way to make `step` fit the budget, with no GPU. Raises DoesNotFit if there is none.

    The first three arguments are those of `memplan.trace`, and the rest those of `memplan plan`. With `choices`
    of "keep", "recompute" or "offload" by block, there is no search: they are checked and predicted.
    """
    settings = Settings.parse(gpu, budget, allocator, steps, routing)
    run = _tracer_for(model, optimizer, step, settings)
    limits = Limits.parse(settings, host_budget, exact, micro_batches)
    return make_plan(run(), functools.partial(run, quiet=True), settings, limits, choices)[0]
