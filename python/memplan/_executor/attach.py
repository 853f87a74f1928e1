"""Finds a script's models and optimizers, with no edit to the script."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from memplan._base.errors import BadInput
from memplan._base.patching import Function
from memplan._executor.executor import Executor
from memplan._executor.weights import page_in
from memplan._formats.plan import PlanData
from memplan._torch.internals import set_allocator
from memplan._torch.patches import intercept_every_call, intercept_new_optimizers

_planned = WeakIdKeyDictionary()


def _wrong_model(plan: PlanData, model: nn.Module) -> str:
    made_for = ", ".join(each.name for each in plan.models)
    return (
        f"the plan was made for another model ({made_for}): the names, shapes, dtypes or trainability of this "
        f"{type(model).__name__}'s parameters differ. Plan again"
    )


def limit_memory(plan: PlanData, device: torch.device) -> Callable[[], None]:
    """Sets the allocator and its cap as the plan was predicted. Returns what lifts the cap."""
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
    """Returns what undoes it, to be called in reverse."""
    if model in _planned:
        raise BadInput("this model is under a plan already: remove that one first")
    executor = Executor(plan)
    undo = [executor.remove, lambda: _planned.pop(model, None)]
    try:
        name, first = executor.name_for(model), next(model.parameters(), None)
        if name is None or first is None:
            raise BadInput(_wrong_model(plan, model))
        if first.is_meta:
            raise BadInput("the model is on the meta device, and has no weights to train: load them first")
        if optimizer is None and plan.state and any(parameter.requires_grad for parameter in model.parameters()):
            raise BadInput("this plan changes how the model is updated: pass the optimizer too")
        target = torch.empty(0, device=device or first.device).device
        if target.type == "cuda":
            set_allocator(plan.allocator)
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
    if target.type == "cuda":
        torch.cuda.empty_cache()
        undo.append(limit_memory(plan, target))
    return undo


def attach(executor: Executor, before_adopting: Callable[[nn.Module], str | None] | None = None) -> None:
    """For the rest of the process. A model is adopted when it is first called."""
    seen, depth = WeakIdKeyDictionary(), threading.local()
    if executor.loader:
        executor.loader.spills = True

    def meet(model: nn.Module) -> None:
        parameters = list(model.parameters())
        is_new = any(parameter.is_cuda for parameter in parameters) and not any(p in seen for p in parameters)
        seen.update(dict.fromkeys([model, *(parameters if is_new else ())]))
        if not is_new:
            return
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
        depth.inside = True
        try:
            return call(module, *args, **kwargs)
        finally:
            depth.inside = False

    def initialize_optimizer(initialize: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        initialize(optimizer, *args, **kwargs)
        executor.watch(optimizer)

    intercept_every_call(call_module)
    intercept_new_optimizers(initialize_optimizer)
