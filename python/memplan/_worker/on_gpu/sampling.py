"""Samples of a real run's losses, first gradients and updates."""

from __future__ import annotations

import collections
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
from memplan._executor.loading import Loader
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


def _like_layers(container: nn.Module) -> list[int]:
    """The positions of the layers with weights that it has most of."""
    positions = collections.defaultdict(list)
    for position, layer in enumerate(container if isinstance(container, nn.ModuleList | nn.Sequential) else ()):
        if next(layer.parameters(), None) is not None:
            positions[repr(layer)].append(position)
    return max(positions.values(), key=len, default=[])


def shorten(model: nn.Module, layers: int) -> None:
    """Drops all but the first few of the model's repeated layers. The other modules keep their names."""
    for container in list(model.modules()):
        like = _like_layers(container)
        if len(like) <= layers or (isinstance(container, nn.ModuleList) and len(like) < len(container)):
            continue
        assert isinstance(container, nn.ModuleList | nn.Sequential)
        before = list(model.parameters())
        if isinstance(container, nn.ModuleList):
            del container[layers:]
        else:
            for position in like[layers:]:
                container[position] = nn.Identity()
        # The optimizer still refers to the dropped weights, so their memory has to be taken from them.
        kept = set(map(id, model.parameters()))
        for parameter in before:
            if id(parameter) not in kept and not isinstance(parameter, Paged):
                parameter.data = parameter.new_empty(0)
        return


class Sampler:
    """Watches the script train, and calls `finish` after the job's steps."""

    def __init__(self, job: VerificationJob, finish: Callable[[Samples], None]) -> None:
        unplanned = replace(PlanData.blank(), models=job.plan.models, inputs=job.plan.inputs)
        self._executor = Executor(job.plan if job.is_planned else unplanned)
        if job.layers and not self._executor.loader:
            # The script builds the whole model, which may not fit until it has been cut down.
            self._executor.loader = Loader(self._executor.link_for)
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
            shorten(model, self._layers)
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
