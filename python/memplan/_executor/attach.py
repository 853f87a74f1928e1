"""Finds a script's models and optimizers, with no edit to the script."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from memplan._base.errors import BadInput
from memplan._base.patching import Function
from memplan._executor import structure
from memplan._executor.executor import Executor
from memplan._executor.replicas import end_spills_before_replication
from memplan._executor.script_line import warn
from memplan._executor.shared_hooks import SharedHooks
from memplan._executor.weights import page_in
from memplan._formats.plan import PlanData
from memplan._torch.allocators import set_allocator
from memplan._torch.compiler import allow_dynamo_through
from memplan._torch.modules import uncompiled
from memplan._torch.patches import intercept_every_call, intercept_new_optimizers

_planned = WeakIdKeyDictionary()


def _wrong_model(plan: PlanData, model: nn.Module) -> str:
    made_for = ", ".join(each.name for each in plan.models)
    return (
        f"the plan was made for another model ({made_for}): the names, shapes, dtypes or trainability of this "
        f"{type(model).__name__}'s parameters differ. Plan again"
    )


def _warn_of_copy(call: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A copy of a planned model is an ordinary model. That suits an average or a teacher, but not further training."""
    if type(module) in _kinds and module.training and torch.is_grad_enabled() and module not in _compared:
        _compared[module] = True
        signatures = {each.signature for executor in _applied.members for each in executor.plan.models}
        trains = any(parameter.requires_grad for parameter in module.parameters())
        if module not in _planned and trains and structure.signature_of(module) in signatures:
            warn(f"this {type(module).__name__} is a copy of a planned model, and runs with no plan: apply one to it")
    return call(module, *args, **kwargs)


_kinds: weakref.WeakSet[type] = weakref.WeakSet()  # the classes of planned models
_compared = WeakIdKeyDictionary()
_applied = SharedHooks[Executor](lambda: [intercept_every_call(_warn_of_copy)])


def _as_planned(executor: Executor, model: nn.Module) -> nn.Module:
    """torch.compile's wrapper changes the parameters' names, so a plan knows either the wrapper or the model."""
    return model if executor.name_for(model) else uncompiled(model)


def limit_memory(plan: PlanData, device: torch.device) -> Callable[[], None]:
    """Gives the allocator the settings and the cap that the prediction assumed. The result lifts the cap."""
    set_allocator(plan.allocator)
    before, total = (
        torch.cuda.get_per_process_memory_fraction(device),
        torch.cuda.get_device_properties(device).total_memory,
    )
    if plan.cap is not None and plan.cap < before * total:
        torch.cuda.set_per_process_memory_fraction(plan.cap / total, device)
    return lambda: torch.cuda.set_per_process_memory_fraction(before, device)


def apply_to(
    plan: PlanData, model: nn.Module, optimizer: Optimizer | None, device: str | torch.device | None
) -> list[Callable[[], None]]:
    """Puts the plan on one model. Returns the functions that take it off again, to be called last to first."""
    if model in _planned or uncompiled(model) in _planned:
        raise BadInput("this model is under a plan already: remove that one first")
    executor = Executor(plan)
    model = _as_planned(executor, model)
    undo = [executor.remove, lambda: _planned.pop(model, None), lambda: _applied.leave(executor)]
    try:
        name, first = executor.name_for(model), next(model.parameters(), None)
        if name is None or first is None:
            raise BadInput(_wrong_model(plan, model))
        if first.is_meta:
            raise BadInput("the model is on the meta device, and has no weights to train: load them first")
        if optimizer is None and plan.state and any(parameter.requires_grad for parameter in model.parameters()):
            raise BadInput("this plan changes how the model is updated: pass the optimizer too")
        if torch.device(device or first.device).type == "cuda":
            set_allocator(plan.allocator)
        target = torch.empty(0, device=device or first.device).device
        if device and executor.loader:
            executor.loader.move(model, target)
        elif device:
            model.to(target)
        if optimizer is not None:
            executor.watch(optimizer)
        executor.adopt(model, name)
    except BaseException:
        executor.remove()
        raise
    _planned[model] = True
    # Watching for copies slows every module's call, and without a measure a copy trains as the model does.
    if plan.changes_the_run:
        _kinds.add(type(model))
        _applied.join(executor)
    allow_dynamo_through()
    if target.type == "cuda":
        torch.cuda.empty_cache()
        undo.append(limit_memory(plan, target))
    return undo


def _has_nothing_left_to_find(executor: Executor) -> bool:
    """Whether a plan with no measure has all its models. Looking for more would slow each module's call.

    Compiled code does not pay for that, and might be compiled again if the calls changed.
    """
    plan = executor.plan
    is_idle = not (plan.changes_the_run or plan.script_compiles or executor.needs_tape())
    return is_idle and len(executor.models) == len(plan.models)


def attach(executor: Executor, before_adopting: Callable[[nn.Module], str | None] | None = None) -> None:
    """Applies the plan for the rest of the process. Each model is adopted when the script first calls it."""
    seen, depth = WeakIdKeyDictionary(), threading.local()
    if executor.loader:
        executor.loader.spills = True
        end_spills_before_replication()

    def meet(model: nn.Module) -> None:
        parameters = list(model.parameters())
        is_new = any(parameter.is_cuda for parameter in parameters) and not any(p in seen for p in parameters)
        seen.update(dict.fromkeys([model, *(parameters if is_new else ())]))
        if not is_new:
            return
        model = model if before_adopting else _as_planned(executor, model)
        if name := (before_adopting or executor.name_for)(model):
            executor.adopt(model, name)
        elif torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters):
            raise BadInput(_wrong_model(executor.plan, model))
        else:
            for parameter in parameters:
                page_in(parameter)
        if executor.loader and len(executor.models) == len(executor.plan.models):
            executor.loader.spills = False

    def call_module(call: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(depth, "inside", False):
            return call(module, *args, **kwargs)
        if module not in seen:
            meet(module)
        elif _has_nothing_left_to_find(executor):
            stop_watching()
        depth.inside = True
        try:
            return call(module, *args, **kwargs)
        finally:
            depth.inside = False

    def initialize_optimizer(initialize: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **kwargs)
        executor.watch(optimizer)

    stop_watching = intercept_every_call(call_module)
    allow_dynamo_through()
    intercept_new_optimizers(initialize_optimizer)
