"""The training loop that `memplan estimate` traces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from memplan._formats.job import ConfigModel, ConfigProgram
from memplan._worker.adapters.transformers import build_model, draw_batch
from memplan._worker.programs.script import attach_executor
from memplan._worker.session import Session


def build_optimizer(name: str, parameters: list[Any]) -> torch.optim.Optimizer:
    if name.startswith("sgd"):
        return torch.optim.SGD(parameters, momentum=0.9 if name == "sgd-momentum" else 0)
    if name == "adafactor":
        return torch.optim.Adafactor(parameters)
    return (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(parameters, fused=name == "adamw-fused" or None)


def train(asked: ConfigModel, batch: int, length: int) -> Iterator[None]:
    """Trains without end, and yields after each step."""
    model = build_model(asked, length)
    optimizer = build_optimizer(asked.optimizer, [p for p in model.parameters() if p.requires_grad])
    autocast = getattr(torch, asked.mixed_precision) if asked.mixed_precision not in (None, "float32") else None
    scaler = torch.GradScaler(enabled=asked.mixed_precision == "float16" and asked.dtype == "float32")
    while True:
        for _ in range(asked.accumulation):
            tokens, labels = draw_batch(model, batch, length)
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                loss = model(input_ids=tokens, labels=labels).loss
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
