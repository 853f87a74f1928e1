"""memplan.profile: records a real run."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.profiler import ProfilerAction

from memplan._api import step as api
from memplan._api.plan import Plan
from memplan._base.errors import BadInput, MemplanError, Unsupported
from memplan._base.files import write_atomically
from memplan._base.sources import classify
from memplan._base.text import printable
from memplan._hooks.recording import Recording, gpu_name, limit_of
from memplan._hooks.rehearsal import Rehearsal, inner_optimizer, size_of, unwrapped
from memplan._native import _tracer
from memplan._reports.explain.explanation import explain_text, explain_trace
from memplan._reports.explain.text import render
from memplan._reports.report import Report
from memplan._torch.build_check import check_torch
from memplan._torch.internals import in_backward
from memplan._torch.patches import intercept_calls

_RECORDING = (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)


@dataclasses.dataclass(frozen=True)
class Moment:
    """The argument of each callback. Sizes are in bytes, and the peak is that of the recording so far."""

    step: int
    allocated: int
    peak_allocated: int
    op: str = ""
    module: str = ""
    phase: str = ""


Callback = Callable[[Moment], object] | None


class Profiler:
    """Records a real run while it is entered. `schedule` and `on_trace_ready` are as torch.profiler has them.

    On an out-of-memory error it prints the explanation, and saves the trace to `oom_trace` unless that is None.
    """

    _active: Profiler | None = None

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[Profiler], object] | None = None,
        on_op: Callback = None,
        on_module: Callback = None,
        on_step: Callback = None,
        on_peak: Callback = None,
        oom_trace: str | os.PathLike[str] | None = "memplan-oom.trace",
        gpu: str | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise BadInput(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._model, self._optimizer = model, inner_optimizer(optimizer)
        self._schedule = schedule or (lambda _: ProfilerAction.RECORD)
        self._on_trace_ready, self._gpu = on_trace_ready, gpu
        self._on_op, self._on_module, self._on_step, self._on_peak = on_op, on_module, on_step, on_peak
        self._oom_trace = None if oom_trace is None else Path(oom_trace)
        self._undo: list[Callable[[], None]] = []
        self._recording: Recording | None = None
        self._rehearsal: Rehearsal | None = None
        self._largest_input = -1
        self._callback_error: Exception | None = None
        self.step_num = 0

    def __enter__(self) -> Self:
        check_torch()
        if Profiler._active:
            raise BadInput("another memplan.profile is running: end that one first")
        devices = [parameter.device for parameter in self._model.parameters()]
        self._device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
        if self._device.type == "cuda" and torch.cuda.get_allocator_backend() == "pluggable":
            raise Unsupported("a pluggable allocator, such as memplan's arena, reports no events: use torch's own")
        _tracer.locate_sources(classify)
        if self._schedule(self.step_num) in _RECORDING:
            self._begin()
        Profiler._active = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        Profiler._active = None
        if isinstance(error, torch.OutOfMemoryError):
            self._explain(error)
        self._end(is_ready=error is None)

    def _begin(self) -> None:
        listener = self._hear if self._on_op or self._on_peak else None
        recording = Recording(self._model, self._optimizer, self._device, self._gpu, listener, bool(self._on_op))
        self._recording, self._undo = recording, [recording.log.stop]
        for path, module in self._model.named_modules(prefix=type(self._model).__name__):
            name = printable(path)
            self._undo.append(intercept_calls(module, functools.partial(self._call, _tracer.intern(name), name)))
        self._undo.append(intercept_calls(self._model, self._call_model))
        if self._optimizer:
            self._undo.append(self._optimizer.register_step_pre_hook(lambda *_: _tracer.begin_update()).remove)
            self._undo += [self._optimizer.register_step_post_hook(self._after_update).remove, _tracer.end_update]

    def _end(self, is_ready: bool) -> None:
        if not self._undo or self._recording is None:
            return
        self._recording.label_gradients()
        while self._undo:
            self._undo.pop()()
        if is_ready:
            self._raise_callback_error()
            if self._on_trace_ready:
                self._on_trace_ready(self)

    def _after_update(self, *_: object) -> None:
        _tracer.end_update()
        self._current().end_step()

    def _moment(self, **place: str) -> Moment:
        log = self._current().log
        return Moment(self.step_num, log.allocated(), log.peaks()[0], **place)

    def _hear(self, site: int, _: int, peak: int) -> None:
        op, module, phase = _tracer.describe_site(site)
        try:
            for callback in filter(None, (self._on_op, peak and self._on_peak)):
                callback(self._moment(op=op, module=module, phase=phase))  # type: ignore[operator]
        except Exception as error:
            # LibTorch only logs an exception from this callback, so it is kept and raised later, in step().
            self._callback_error = self._callback_error or error

    def _raise_callback_error(self) -> None:
        error, self._callback_error = self._callback_error, None
        if error:
            raise error

    def _call(self, text: int, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _tracer.enter_module(text)
        try:
            result = call(*args, **kwargs)
        finally:
            _tracer.leave_module()
        if self._on_module:
            self._on_module(self._moment(module=name, phase="recompute" if in_backward() else "forward"))
        return result

    def _call_model(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and (size := size_of(args, kwargs)) > self._largest_input:
            kind = self._device.type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            self._largest_input, self._rehearsal = size, Rehearsal(args, kwargs, autocast)
        return call(*args, **kwargs)

    def step(self) -> None:
        """Call it at the end of each training step."""
        self._raise_callback_error()
        if self._undo and not self._optimizer:
            self._current().end_step()
        if self._undo and self._on_step:
            self._on_step(self._moment())
        saves = self._schedule(self.step_num) == ProfilerAction.RECORD_AND_SAVE
        self.step_num += 1
        records = self._schedule(self.step_num) in _RECORDING
        if saves or not records:
            self._end(is_ready=True)
        if records and not self._undo:
            self._begin()

    def _current(self) -> Recording:
        if self._recording is None:
            raise BadInput(
                "nothing has been recorded yet: enter the profile, and run the steps that its schedule names"
            )
        return self._recording

    def report(self) -> Report:
        """The report of the latest recording."""
        return self._current().report()

    def _job(self, step: Callable[..., object] | None) -> tuple[nn.Module, Optimizer | None, Callable[..., object]]:
        if not (chosen := step or self._rehearsal):
            raise BadInput("the model was not called while it was recorded: pass a step, as memplan.trace takes it")
        return self._model, self._optimizer, chosen

    def compare(self, step: Callable[..., object] | None = None) -> dict[str, dict[str, int]]:
        """Gives each peak twice: as `measured` in the recording, and as `predicted` by a trace of `step`.

        The default step calls the model on the largest inputs that it was given. Its loss is the model's own, or else
        the mean square of the output.
        """
        recording = self._current()
        with unwrapped(self._model):
            predicted = api.trace(*self._job(step), gpu=recording.gpu.name, steps=3)
        peaks = zip(("peak_allocated", "peak_reserved"), recording.log.peaks(), strict=True)
        return {name: {"measured": measured, "predicted": getattr(predicted, name)} for name, measured in peaks}

    def plan(self, step: Callable[..., object] | None = None, **options: Any) -> Plan:
        """As `memplan.plan`, with the default step of `compare`."""
        options = {"gpu": self._gpu or gpu_name(self._device), "steps": 3} | options
        with unwrapped(self._model):
            return api.plan(*self._job(step), **options)

    def _explain(self, error: BaseException) -> None:
        try:
            found = None
            if self._undo:
                recording = self._current()
                recording.log.note_fatal_failure()
                recording.label_gradients()
                trace = recording.trace()
                found = explain_trace(trace, recording.gpu, True, limit_of(self._device))
                if self._oom_trace:
                    write_atomically(self._oom_trace, trace.encode())
                    print(f"memplan: the trace is in {self._oom_trace}", file=sys.stderr)
            # The replay may fit where the run did not, by placing blocks differently. The error's text is then used.
            print(render(found if found and found.out_of_memory else explain_text(str(error))), file=sys.stderr)
        except MemplanError as problem:
            print(f"memplan: no explanation: {problem}", file=sys.stderr)


profile = Profiler
