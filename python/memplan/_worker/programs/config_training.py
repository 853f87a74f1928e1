"""The training loop that `memplan estimate` traces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from memplan._formats.job import ConfigModel, ConfigProgram
from memplan._native import _tracer
from memplan._worker.adapters import require
from memplan._worker.programs.config_images import Images
from memplan._worker.programs.config_model import build_model, draw_batch
from memplan._worker.programs.script import attach_executor
from memplan._worker.session import Session


def build_optimizer(name: str, parameters: list[Any]) -> torch.optim.Optimizer:
    if name.startswith("sgd"):
        return torch.optim.SGD(parameters, momentum=0.9 if name == "sgd-momentum" else 0)
    if name.endswith("8bit"):
        kinds = require("bitsandbytes.optim")
        return (kinds.PagedAdamW8bit if name.startswith("paged") else kinds.AdamW8bit)(parameters)  # type: ignore[no-any-return]
    if name == "adafactor":
        return torch.optim.Adafactor(parameters)
    return (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(parameters, fused=name == "adamw-fused" or None)


def compile_layers(model: torch.nn.Module, paths: list[str]) -> None:
    """A model that is spread over GPUs is compiled layer by layer, since the collectives between them break a graph."""
    for path in paths:
        model.get_submodule(path).compile()


def train(asked: ConfigModel, batch: int, length: int) -> Iterator[None]:
    """Trains without end, and yields after each step."""
    model = build_model(asked, length)
    optimizer = build_optimizer(asked.optimizer, [p for p in model.parameters() if p.requires_grad])
    autocast = getattr(torch, asked.mixed_precision) if asked.mixed_precision not in (None, "float32") else None
    scaler = torch.GradScaler(enabled=asked.mixed_precision == "float16" and asked.dtype == "float32")
    if asked.compiled:
        _tracer.assume("torch.compile is applied to the whole model, with its loss.")
        model.compile()
    images = Images(model, asked.images, length) if asked.images else None
    while True:
        for _ in range(asked.accumulation):
            tokens, labels = draw_batch(model, batch, length)
            more = images.add_to(tokens) if images else {}
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                loss = model(input_ids=tokens, labels=labels, **more).loss
            scaler.scale(loss).backward()
            del loss
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


def run(session: Session, program: ConfigProgram) -> None:
    attach_executor(session)
    for _ in train(program.model, program.batch, program.length):
        pass
