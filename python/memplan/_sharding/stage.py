"""One rank's share of a model, as modules that each turn a micro-batch into a hidden state or a loss."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from memplan._formats.layouts import Anatomy
from memplan._sharding.losses import Loss
from memplan._torch.patches import intercept_calls


class _EndOfStage(BaseException):
    """Carries the hidden state out of the model's forward. It is no Exception, so that the model cannot catch it."""


class Runner:
    """Runs a span of the model's layers through its own forward, so that it builds its masks and positions as usual.

    Other stages' modules lose their weights but stay in the model, so that the names in `state_dict` do not change.
    """

    def __init__(self, model: nn.Module, loss: Loss, mixed_precision: str | None) -> None:
        self.model, self._loss = model, loss
        self.scale: torch.Tensor | float = 1  # of the loss
        self.around_pass: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._autocast = getattr(torch, mixed_precision) if mixed_precision else None
        self._received: Any = None
        self._span = range(0)
        self._layer_outputs = 0

    def cut(self, anatomy: Anatomy, spans: list[range]) -> None:
        """Takes every weight out of the model that these spans of its layers do not need."""
        is_first, is_last = spans[0].start == 0, spans[-1].stop == len(anatomy.layers)
        self._layer_outputs = anatomy.layer_outputs
        if is_first and is_last:
            return
        for position, layer in enumerate(map(self.model.get_submodule, anatomy.layers)):
            if not any(position in span for span in spans):
                self._hollow(layer)
            if not any(position in span for span in spans[-1:]):
                intercept_calls(layer, functools.partial(self._call_layer, position))
        for path in anatomy.embeddings:
            embedding: Any = self.model.get_submodule(path)
            blank = functools.partial(self._call_embedding, embedding.embedding_dim, embedding.weight.dtype)
            intercept_calls(embedding, blank)
            if not is_first:
                self._hollow(embedding)
        for path in () if is_last else anatomy.last:
            self._hollow(self.model.get_submodule(path))
        for name in anatomy.early * (not is_first) + anatomy.late * (not is_last):
            self._disown(*name.rpartition(".")[::2])

    def _disown(self, path: str, name: str) -> None:
        """Turns another stage's parameter into a buffer, which forward can read but which is not trained or saved."""
        module = self.model.get_submodule(path)
        if (parameter := getattr(module, name)) is not None:
            delattr(module, name)
            module.register_buffer(name, parameter.detach(), persistent=False)

    @staticmethod
    def _hollow(module: nn.Module) -> None:
        for part in module.modules():
            for name, _ in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
                setattr(part, name, None)

    def _call_embedding(
        self, width: int, dtype: torch.dtype, call: Callable[..., Any], indices: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._span.start:
            return indices.new_zeros((*indices.shape, width), dtype=dtype)
        return call(indices, *args, **kwargs)

    def _call_layer(self, position: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if position >= self._span.stop:
            raise _EndOfStage(args[0])
        if position in self._span:
            return call(*args, **kwargs)
        return (self._received, *[None] * (self._layer_outputs - 1)) if self._layer_outputs else self._received

    def run(self, span: range, received: torch.Tensor, *batch: torch.Tensor) -> Any:
        self._span, self._received = span, received
        # Autocast's cache is off, because it would keep a copy of each weight after FSDP has freed the original.
        autocast = torch.autocast(received.device.type, self._autocast, bool(self._autocast), cache_enabled=False)
        with self.around_pass():
            try:
                with autocast:
                    return (self._loss(self.model, *batch).float() * self.scale).reshape(1)
            except _EndOfStage as end:
                return end.args[0].contiguous()
            finally:
                self._received = None


class Stage(nn.Module):
    """One chunk of a pipeline, or the whole model. FSDP and the schedules manage the weights of `model`."""

    def __init__(self, runner: Runner, model: nn.Module, span: range = range(0)) -> None:
        super().__init__()
        self.model, self.span, self._runner = model, span, runner

    def forward(self, received: torch.Tensor, **batch: torch.Tensor) -> Any:
        return self._runner.run(self.span, received, *batch.values())


def stages_of(runner: Runner, anatomy: Anatomy, spans: list[range]) -> list[Stage]:
    """Interleaved chunks are each a root for FSDP, so each must hold its own modules and no others."""
    if len(spans) == 1:
        return [Stage(runner, runner.model, spans[0])]

    def own_modules(span: range) -> nn.Module:
        before, after = anatomy.embeddings * (span.start == 0), anatomy.last * (span.stop == len(anatomy.layers))
        return nn.ModuleList(
            map(runner.model.get_submodule, [*before, *anatomy.layers[span.start : span.stop], *after])
        )

    return [Stage(runner, own_modules(span), span) for span in spans]


def numbered(batch: tuple[torch.Tensor, ...]) -> dict[str, torch.Tensor]:
    """The batch as keyword arguments, since those are what a pipeline's schedule passes to every stage."""
    return {f"input_{index}": tensor for index, tensor in enumerate(batch)}
