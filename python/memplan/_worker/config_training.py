"""The script that `memplan estimate` traces: python config_training.py JOB BATCH LENGTH"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import Any

import torch

from memplan._worker.config_model import build_model, build_optimizer, draw_batch


def train(job: dict[str, Any], batch: int, length: int) -> Iterator[None]:
    """Yields after each step."""
    model = build_model(job, length)
    optimizer = build_optimizer(job["optimizer"], [p for p in model.parameters() if p.requires_grad])
    mixed = job["mixed_precision"] not in (None, "float32")
    scaler = torch.GradScaler(enabled=job["mixed_precision"] == "float16" and job["dtype"] == "float32")
    while True:
        for _ in range(job["accumulation"]):
            tokens, labels = draw_batch(model, batch, length)
            with torch.autocast("cuda", getattr(torch, job["mixed_precision"]) if mixed else None, enabled=mixed):
                loss = model(input_ids=tokens, labels=labels).loss
            scaler.scale(loss).backward()
            del loss
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


if __name__ == "__main__":
    for _ in train(json.loads(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])):
        pass
