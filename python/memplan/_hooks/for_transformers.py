"""The callback for transformers' Trainer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from memplan._base.patching import intercept
from memplan._hooks.rehearsal import Rehearsal
from memplan._hooks.watcher import Watcher
from memplan._torch.patches import intercept_calls


class TrainerCallback(Watcher, transformers.TrainerCallback):
    _undo: Sequence[Callable[[], None]] = ()

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        model, optimizer = given["model"], given["optimizer"]
        autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None

        # Trainer passes neither the batch nor an exception to its callbacks, so both are taken from the model's call.
        # Drawing a batch from the loader instead would change the order of the data.
        def call_model(call: Callable[..., Any], /, *inputs: Any, **named: Any) -> Any:
            try:
                if self._checks and model.training:
                    self._check(
                        model,
                        optimizer,
                        Rehearsal.of("__call__", inputs, named, autocast, args.gradient_accumulation_steps),
                    )
                return call(*inputs, **named)
            except BaseException as error:
                self._stop(error)
                raise

        def explain_and_report(
            report: Callable[..., Any], kind: type[BaseException], error: BaseException, traceback: Any
        ) -> None:
            report(kind, error, traceback)
            self._stop(error)

        # Trainer may start again with a smaller batch after an error, so first undo what the last start left.
        self.on_train_end(args, state, control)
        self._undo = [intercept_calls(model, call_model), intercept(sys, "excepthook", explain_and_report)]
        self._start(model, optimizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._stop()
        for undo in self._undo:
            undo()
        self._undo = ()
