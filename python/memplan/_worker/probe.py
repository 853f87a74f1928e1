"""The worker that measures ops on a real device."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from typing import Any

import torch

from memplan._build_check import check_torch
from memplan._cache import Platform
from memplan._gpu_profile import GpuProfile
from memplan._process import Channel
from memplan.errors import MemplanError, Unsupported

_MAX_IDLE_BYTES = 1 << 30


def _platform(device: str) -> Platform:
    check_torch()
    if device == "cpu":
        return Platform.of_this_torch("cpu")
    if not torch.cuda.is_available():
        raise Unsupported(f"measuring needs a GPU, and torch {torch.__version__} finds none")
    return Platform.of_this_torch(torch.cuda.get_device_name())


def _has_modelled_results(call: str, footprint: str, gpu: GpuProfile) -> bool:
    from memplan import _tracer

    def layouts(text: str) -> str:
        return re.sub(r"#\d+", "", text.partition("=>")[2])

    try:
        return layouts(_tracer.model(call, gpu)[0]) == layouts(footprint)
    except Exception:
        return False


def _measure(device: str, call: str, compare_on: dict[str, Any] | None) -> dict[str, Any]:
    from memplan import _tracer

    on_gpu = device != "cpu"
    try:
        measured = _tracer.measure(call, device, torch.cuda.get_device_capability()[0] if on_gpu else 0)
        surprised = compare_on and not _has_modelled_results(call, measured[1], GpuProfile(**compare_on))
        return {"measured": measured, "surprised": surprised}
    except Exception as error:
        return {"error": str(error).partition("\n")[0]}
    finally:
        # After a failed assertion on the device this raises, and the worker is replaced.
        if on_gpu:
            torch.cuda.synchronize()
            if torch.cuda.memory_reserved() > _MAX_IDLE_BYTES:
                torch.cuda.empty_cache()


def main(channel: Channel, device: str) -> None:
    try:
        channel.send({"platform": dataclasses.asdict(_platform(device))})
    except MemplanError as error:
        channel.send({"error": str(error)})
        return
    from memplan._worker.torch_internals import meta_kernels

    meta_kernels.install()
    with contextlib.suppress(EOFError):
        while True:
            channel.send(_measure(device, *channel.receive()))
