"""Ordinary training loops, shared by the reference workloads. Nothing here knows about the tracer."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

DEVICE = "cuda"
Batch = dict[str, torch.Tensor]


@dataclasses.dataclass
class Job:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    batch: Callable[[int], Batch]
    loss: Callable[[Any, Batch], torch.Tensor] = lambda model, batch: model(**batch).loss
    autocast: torch.dtype | None = None
    scaler: torch.amp.GradScaler | None = None
    accumulate: int = 1
    clip: float | None = None
    steps: int = 3

    def backward(self, index: int) -> None:
        batch = self.batch(index)
        precision = torch.autocast(DEVICE, self.autocast) if self.autocast else contextlib.nullcontext()
        with precision:
            loss = self.loss(self.model, batch)
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def update(self) -> None:
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()

    def timed_steps(self, steps: int, before_update: Callable[[], object] = lambda: None) -> list[float]:
        self.model.train()
        seconds = []
        for index in range(steps):
            start = time.perf_counter()
            for _ in range(self.accumulate):
                self.backward(index)
            before_update()
            self.update()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return seconds

    def run(self) -> None:
        self.timed_steps(self.steps)


def from_config(
    auto: str, kind: str, dtype: torch.dtype = torch.float32, attention: str | None = None, **fields: Any
) -> Any:
    """A randomly initialised Hugging Face model, built directly on the device."""
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, **fields)
    with torch.device(DEVICE):
        return getattr(transformers, auto).from_config(config, dtype=dtype, attn_implementation=attention)


def causal_lm(kind: str, dtype: torch.dtype = torch.float32, **fields: Any) -> Any:
    return from_config("AutoModelForCausalLM", kind, dtype, **fields)


def tokens(rows: int, *lengths: int, padded: bool = False) -> Callable[[int], Batch]:
    """Token batches; step i has length lengths[i % len(lengths)]."""

    def batch(index: int) -> Batch:
        length = lengths[index % len(lengths)]
        ids = torch.randint(5, 1000, (rows, length)).to(DEVICE)
        if not padded:
            return {"input_ids": ids, "labels": ids}
        mask = torch.ones(rows, length, dtype=torch.long)
        mask[0, length // 2 :] = 0
        return {"input_ids": ids, "labels": ids, "attention_mask": mask.to(DEVICE)}

    return batch


def images(*shape: int, layout: torch.memory_format = torch.contiguous_format) -> Callable[[int], Batch]:
    return lambda _: {
        "x": torch.randn(*shape, device=DEVICE).to(memory_format=layout),
        "y": torch.randint(0, 10, shape[:1], device=DEVICE),
    }


def classify(model: Any, batch: Batch) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"])


def adamw(model: torch.nn.Module, **options: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, **options)


def sgd(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


def main(workloads: dict[str, Callable[[], Job]]) -> None:
    if len(sys.argv) != 2 or sys.argv[1] not in workloads:
        sys.exit(f"usage: {sys.argv[0]} {{{'|'.join(workloads)}}}")
    torch.manual_seed(0)
    workloads[sys.argv[1]]().run()
