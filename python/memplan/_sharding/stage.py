"""One rank's share of a model, as a module that turns a micro-batch into a hidden state or a loss."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from memplan._executor.heads import Heads
from memplan._executor.projection import Use, refuse_if_late
from memplan._formats.layouts import Anatomy, StageData
from memplan._sharding.recomputation import lighten, recompute
from memplan._torch.patches import intercept_calls

Loss = Callable[..., torch.Tensor]
_LOSS_ROWS = 1024


def token_loss(model: nn.Module, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """A transformers model's own loss, or else the cross entropy of the model's logits."""
    plain: Any = getattr(model, "get_base_model", lambda: model)()  # the model inside PEFT's wrapper, if any
    if "labels" not in inspect.signature(plain.forward).parameters:
        return F.cross_entropy(model(tokens).flatten(0, -2).float(), labels.flatten())
    caches = getattr(getattr(model, "config", None), "use_cache", False)
    loss: torch.Tensor = model(input_ids=tokens, labels=labels, **({"use_cache": False} if caches else {})).loss
    return loss


@dataclasses.dataclass(frozen=True)
class Task:
    """A loss function, with one row of its inputs to trace it on."""

    loss: Loss
    row: tuple[torch.Tensor, ...]

    def __call__(self, model: nn.Module) -> torch.Tensor:
        return self.loss(model, *self.row)


def chunk_loss(
    model: nn.Module, path: str, releases: Callable[[], int] = lambda: 0, on_use: Callable[[Use], None] = refuse_if_late
) -> None:
    """Chunks the loss of the output layer at `path`. `releases` counts the times that FSDP has freed its weights."""
    head, heads = model.get_submodule(path), Heads({path: _LOSS_ROWS}, releases, lambda _, use: on_use(use))
    heads.adopt(model, "")
    intercept_calls(head, lambda call, *args, **kwargs: heads.call(head, path, call, args, kwargs))


class _EndOfStage(BaseException):
    """Carries the hidden state out of the model's forward. It is no Exception, so that the model cannot catch it."""


class Stage(nn.Module):
    """Every stage runs the model's own forward, so that the model builds its masks and positions as usual.

    Other stages' modules lose their weights but stay in the model, so that the names in `state_dict` do not change.
    """

    def __init__(self, model: nn.Module, loss: Loss, mixed_precision: str | None, scale: float = 1) -> None:
        super().__init__()
        self.model = model
        self._compute, self._scale = functools.partial(loss, model), scale
        self._autocast = getattr(torch, mixed_precision) if mixed_precision else None
        self._received: Any = None
        self._layer_outputs = 0

    def cut(self, anatomy: Anatomy, stages: list[StageData], index: int) -> list[nn.Module]:
        """Takes the other stages' weights out of the model, and applies this stage's measures. Returns its layers."""
        layers = [self.model.get_submodule(path) for path in anatomy.layers]
        own, first = stages[index], sum(stage.layers for stage in stages[:index])
        end = first + own.layers
        self._layer_outputs = anatomy.layer_outputs
        for position, layer in enumerate(layers):
            if not first <= position < end:
                self._hollow(layer, self._pass_received if position < first else self._leave)
            elif position - first < own.recomputed:
                recompute(layer, offloads_input=position - first < own.offloaded)
            elif position - first < own.recomputed + own.lightened:
                lighten(layer)
        for path in anatomy.embeddings if index else ():
            embedding: Any = self.model.get_submodule(path)
            self._hollow(embedding, functools.partial(self._blank, embedding.embedding_dim, embedding.weight.dtype))
        for path in anatomy.last if index + 1 < len(stages) else ():
            self._hollow(self.model.get_submodule(path), self._leave)
        for name in anatomy.early * (index > 0) + anatomy.late * (index + 1 < len(stages)):
            self._disown(*name.rpartition(".")[::2])
        return layers[first:end]

    def _disown(self, path: str, name: str) -> None:
        """Turns another stage's parameter into a buffer, which forward can read but which is not trained or saved."""
        module = self.model.get_submodule(path)
        if (parameter := getattr(module, name)) is not None:
            delattr(module, name)
            module.register_buffer(name, parameter.detach(), persistent=False)

    @staticmethod
    def _hollow(module: nn.Module, forward: Callable[..., Any]) -> None:
        for part in module.modules():
            for name, _ in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
                setattr(part, name, None)
        module.forward = forward

    @staticmethod
    def _blank(width: int, dtype: torch.dtype, indices: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return indices.new_zeros((*indices.shape, width), dtype=dtype)

    def _pass_received(self, *_: Any, **__: Any) -> Any:
        return (self._received, *[None] * (self._layer_outputs - 1)) if self._layer_outputs else self._received

    @staticmethod
    def _leave(hidden: torch.Tensor, *_: Any, **__: Any) -> None:
        raise _EndOfStage(hidden)

    def forward(self, received: torch.Tensor, **batch: torch.Tensor) -> Any:
        self._received = received
        # Autocast's cache is off, because it would keep a copy of each weight after FSDP has freed the original.
        autocast = torch.autocast(received.device.type, self._autocast, bool(self._autocast), cache_enabled=False)
        try:
            with autocast:
                return (self._compute(*batch.values()).float() * self._scale).reshape(1)
        except _EndOfStage as end:
            return end.args[0].contiguous()
        finally:
            self._received = None


def numbered(batch: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
    """The batch as keyword arguments, since those are what a pipeline's schedule passes to every stage."""
    return {f"input_{index}": tensor for index, tensor in enumerate(batch)}
