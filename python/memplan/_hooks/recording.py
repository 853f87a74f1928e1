"""Records the allocator's events during a part of a real run, and makes a Report of them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memplan._base.allocator_settings import allocator_from
from memplan._base.text import printable
from memplan._formats.trace_properties import properties_of, update_properties
from memplan._gpus.catalog import choose_gpu, name_for_card
from memplan._native import _core, _tracer
from memplan._reports.prediction import build_report
from memplan._reports.report import Report
from memplan._reports.scenarios import without_limit

Listener = Callable[[int, int, int], None]


def _storage(tensor: Any) -> torch.UntypedStorage | None:
    local = tensor.to_local() if hasattr(tensor, "device_mesh") else tensor
    is_plain = type(local) in (torch.Tensor, nn.Parameter) and local.layout is torch.strided
    return local.untyped_storage() if is_plain else None


def limit_of(device: torch.device) -> int | None:
    """The most that this process can reserve, given its cap and what other processes hold on the GPU."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return min(cap, free + torch.cuda.memory_reserved(device))


def gpu_name(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_properties(device)
    return name_for_card(card.name, 10 * card.major + card.minor, card.total_memory)


class Recording:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        device: torch.device,
        gpu: str | None,
        listener: Listener | None,
        hears_every_op: bool,
    ) -> None:
        self._device, self._optimizer = device, optimizer
        self.gpu, self._notes = choose_gpu(gpu or gpu_name(device))
        self._parameters = [(parameter, printable(name)) for name, parameter in model.named_parameters()]
        self._buffers = [(buffer, printable(name)) for name, buffer in model.named_buffers()]
        self._step_ends = [time.perf_counter()]
        self.log = _tracer.LiveLog(str(device), *self._held(), listener, hears_every_op)
        self._label("parameters", iter(self._parameters + self._buffers))
        self.label_gradients()
        self._label("optimizer_state", self._state())

    def _state(self) -> Iterator[tuple[torch.Tensor, str]]:
        for parameter, name in self._parameters if self._optimizer else ():
            state = self._optimizer.state.get(parameter, {})  # type: ignore[union-attr]
            yield from ((value, f"{key} of {name}") for key, value in state.items() if torch.is_tensor(value))

    def _gradients(self) -> Iterator[tuple[torch.Tensor, str]]:
        return ((parameter.grad, name) for parameter, name in self._parameters if parameter.grad is not None)

    def _held(self) -> tuple[list[tuple[int, int]], int]:
        """The address and size of each block that is allocated before the recording starts, and the reserved bytes."""
        if self._device.type != "cuda":
            storages = filter(None, (_storage(each) for each, _ in (*self._parameters, *self._buffers, *self._state())))
            return list({each.data_ptr(): each.nbytes() for each in storages}.items()), 0
        segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == self._device.index]
        blocks = [block for each in segments for block in each["blocks"] if block["state"] == "active_allocated"]
        return [(block["address"], block["size"]) for block in blocks], torch.cuda.memory_reserved(self._device)

    def _label(self, category: str, tensors: Iterator[tuple[torch.Tensor, str]]) -> None:
        self.log.label(category, [(found.data_ptr(), name) for each, name in tensors if (found := _storage(each))])

    def label_gradients(self) -> None:
        self._label("gradients", self._gradients())

    def end_step(self) -> None:
        # An optimizer makes its state in its first update, so only the first two steps look for new state.
        if len(self._step_ends) < 3:
            self._label("optimizer_state", self._state())
        self.label_gradients()
        self.log.end_step()
        self._step_ends.append(time.perf_counter())

    def trace(self) -> _core.Trace:
        trace = _core.Trace.decode(self.log.snapshot(self.gpu.name))
        allocator = allocator_from(os.environ)
        replayed = _core.replay(trace, without_limit(allocator))["reserved"]
        update_properties(trace, allocator=printable(allocator), unexplained=max(0, self.log.peaks()[1] - replayed))
        where = "" if self._device.type == "cuda" else " It ran on the CPU, whose kernels allocate differently."
        note = "This is a recording of a real run, whose sizes are those of the allocator's blocks."
        trace.assumptions = [note + where, *trace.assumptions]
        return trace

    def report(self) -> Report:
        trace, (allocated, reserved), ends = self.trace(), self.log.peaks(), self._step_ends
        notes = [*self._notes, "Both peaks are measured. The rest is from a replay, which starts with an empty cache."]
        limit = limit_of(self._device)
        budget = limit if limit and limit <= self.gpu.total_memory - self.gpu.context else None
        report = build_report(trace, self.gpu, properties_of(trace).allocator, budget, notes)
        seconds = (ends[-1] - ends[0]) / (len(ends) - 1) if ends[1:] else None
        return report._with(
            peak_allocated=allocated,
            peak_reserved=reserved,
            peak_process=reserved + self.gpu.context,
            seconds_per_step=seconds,
        )
