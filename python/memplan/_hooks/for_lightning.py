"""The callback for Lightning."""

from __future__ import annotations

from typing import Any

import lightning
import torch

from memplan._hooks.rehearsal import Rehearsal
from memplan._hooks.watcher import Watcher

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class LightningCallback(Watcher, lightning.Callback):
    _updates = 0

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        optimizer = trainer.optimizers[0] if trainer.optimizers else None
        if self._checks:
            takes_index = pl_module.training_step.__code__.co_argcount > 2
            inputs = (batch, batch_idx) if takes_index else (batch,)
            autocast = _AUTOCAST.get(trainer.precision)
            self._check(
                pl_module,
                optimizer,
                Rehearsal.of("training_step", inputs, {}, autocast, trainer.accumulate_grad_batches),
            )
        self._updates = trainer.global_step
        self._start(pl_module, optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step != self._updates:
            self._end_step()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(exception)
