"""Samples of a real run's losses, first gradients and updates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from memplan._base.patching import Function, wrap
from memplan._executor.attach import attach
from memplan._executor.executor import Executor
from memplan._executor.paged import Paged
from memplan._formats.job import Samples, VerificationJob
from memplan._formats.plan import PlanData
from memplan._torch.patches import intercept_backward

_SAMPLES = 2048


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spread elements. It takes no device memory, so that the peak stays the plan's own."""
    plain = tensor.to_host() if isinstance(tensor, Paged) else tensor.detach()
    flat = plain.as_strided([plain.numel()], [1]) if plain.is_contiguous() else plain.cpu().flatten()
    return flat[:: max(1, len(flat) // _SAMPLES) | 1].cpu().double()


def _shorten(model: nn.Module, layers: int) -> None:
    """Drops all but the first few of each list of like layers."""
    for module in list(model.modules()):
        if isinstance(module, nn.ModuleList) and len(module) > layers and len({repr(layer) for layer in module}) == 1:
            for parameter in module[layers:].parameters():
                if not isinstance(parameter, Paged):
                    parameter.data = parameter.new_empty(0)
            del module[layers:]
            return


class Sampler:
    """Watches the script train, and calls `finish` after the job's steps."""

    def __init__(self, job: VerificationJob, finish: Callable[[Samples], None]) -> None:
        unplanned = replace(PlanData.blank(), models=job.plan.models, inputs=job.plan.inputs)
        self._executor = Executor(job.plan if job.is_planned else unplanned)
        self._layers, self._steps_left, self._finish = job.layers, job.steps, finish
        self._losses: list[float] = []
        self._gradients: dict[str, torch.Tensor] = {}
        self._first: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        attach(self._executor, self._name)
        wrap(self._executor, "adopt")(self._adopt)
        intercept_backward(self._backward)
        register_optimizer_step_post_hook(self._after_step)

    def _name(self, model: nn.Module) -> str | None:
        name = self._executor.name_for(model)
        if name and self._layers:
            _shorten(model, self._layers)
        return name

    def _adopt(self, adopt: Function, model: nn.Module, name: str) -> None:
        adopt(model, name)
        for path, parameter in model.named_parameters(prefix=name):
            if parameter.requires_grad:
                self._first[path] = parameter, _sample(parameter)
                parameter.register_hook(functools.partial(self._on_gradient, path))

    def _on_gradient(self, path: str, gradient: torch.Tensor) -> None:
        if path not in self._gradients:
            self._gradients[path] = _sample(gradient)

    def _backward(self, backward: Function, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(tensors, torch.Tensor) and tensors.numel() == 1:
            self._losses.append(tensors.item())
        backward(tensors, *args, **kwargs)

    def _after_step(self, *_: object) -> None:
        self._steps_left -= 1
        if not self._steps_left:
            self._finish(self.samples())

    def samples(self) -> Samples:
        torch.cuda.synchronize()
        return Samples(
            peak_reserved=torch.cuda.max_memory_reserved(),
            losses=self._losses,
            gradients={path: sample.tolist() for path, sample in self._gradients.items()},
            updates={path: (_sample(parameter) - first).tolist() for path, (parameter, first) in self._first.items()},
        )
