"""Samples of a real run's losses, first gradients and updates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from memplan._executor.attach import attach
from memplan._executor.executor import Executor, Fields
from memplan._executor.paged import Paged
from memplan._worker.patching import Function, wrap

_SAMPLES = 2048


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spread elements. It takes no device memory, so that the peak stays the plan's own."""
    plain = tensor.to_host() if isinstance(tensor, Paged) else tensor.detach()
    flat = plain.as_strided([plain.numel()], [1]) if plain.is_contiguous() else plain.cpu().flatten()
    return flat[:: max(1, len(flat) // _SAMPLES) | 1].cpu().double()


def _shorten(model: nn.Module, blocks: int) -> None:
    """Drops all but the first few of each list of like layers."""
    for module in list(model.modules()):
        if isinstance(module, nn.ModuleList) and len(module) > blocks and len({repr(layer) for layer in module}) == 1:
            for parameter in module[blocks:].parameters():
                if not isinstance(parameter, Paged):
                    parameter.data = parameter.new_empty(0)
            del module[blocks:]
            return


class Sampler:
    """With `blocks`, the model is scaled down to so many layers."""

    def __init__(self, plan: Fields, planned: bool, blocks: int, steps: int, finish: Callable[[Fields], None]) -> None:
        blank: Fields = {"segments": [], "chunked_losses": [], "token_chunks": [], "micro_batches": [], "state": None}
        self._executor = Executor(plan if planned else plan | blank)
        self._blocks, self._steps_left, self._finish = blocks, steps, finish
        self._losses: list[float] = []
        self._gradients: dict[str, torch.Tensor] = {}
        self._first: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        attach(self._executor, self._name)
        wrap(self._executor, "adopt")(self._adopt)
        wrap(torch.autograd, "backward")(self._backward)
        register_optimizer_step_post_hook(self._after_step)

    def _name(self, model: nn.Module) -> str | None:
        name = self._executor.name_for(model)
        if name and self._blocks:
            _shorten(model, self._blocks)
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
            self._finish(self.findings())

    def findings(self) -> Fields:
        torch.cuda.synchronize()
        return {
            "peak_reserved": torch.cuda.max_memory_reserved(),
            "loss": {"": self._losses},
            "gradients": {path: sample.tolist() for path, sample in self._gradients.items()},
            "updates": {
                path: (_sample(parameter) - first).tolist() for path, (parameter, first) in self._first.items()
            },
        }
