"""The worker that measures ops on a real device."""

from __future__ import annotations

import contextlib
import re

import torch

from memplan._base.errors import MemplanError, Unsupported
from memplan._base.processes import Channel
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.measurements import Measurement, Platform
from memplan._formats.messages import CallMeasured, MeasureCall, ProbeReady, Problem
from memplan._torch.build_check import check_torch
from memplan._torch.versions import installed_versions

_MAX_IDLE_BYTES = 1 << 30


def _platform(device: str) -> Platform:
    check_torch()
    if device == "cpu":
        return Platform("cpu", *installed_versions())
    if not torch.cuda.is_available():
        raise Unsupported(f"measuring needs a GPU, and torch {torch.__version__} finds none")
    return Platform(torch.cuda.get_device_name(), *installed_versions())


def _has_modelled_results(call: str, footprint: str, gpu: GpuProfile) -> bool:
    from memplan._native import _tracer

    def geometry(text: str) -> str:
        return re.sub(r"#\d+", "", text.partition("=>")[2])

    try:
        return geometry(_tracer.model(call, gpu)[0]) == geometry(footprint)
    except Exception:
        return False


def _measure(device: str, request: MeasureCall) -> CallMeasured | Problem:
    from memplan._native import _tracer
    from memplan._worker.device import extensions

    on_gpu = device != "cpu"
    try:
        for file, module in request.files.items():
            extensions.load(file, module)
        call, gpu = request.call, request.compare_on
        measured = Measurement(*_tracer.measure(call, device, torch.cuda.get_device_capability()[0] if on_gpu else 0))
        return CallMeasured(
            measured, surprised=gpu is not None and not _has_modelled_results(call, measured.steady, gpu)
        )
    except Exception as error:
        return Problem(str(error).partition("\n")[0])
    finally:
        # After a failed assertion on the device this raises, and the worker is replaced.
        if on_gpu:
            torch.cuda.synchronize()
            if torch.cuda.memory_reserved() > _MAX_IDLE_BYTES:
                torch.cuda.empty_cache()


def main(channel: Channel, device: str) -> None:
    try:
        channel.send(ProbeReady(_platform(device)))
    except MemplanError as error:
        channel.send(Problem.of(error))
        return
    from memplan._worker.device import extensions, meta_kernels

    meta_kernels.install()
    extensions.run_on(torch.device(device))
    with contextlib.suppress(EOFError):
        while True:
            channel.send(_measure(device, channel.receive(MeasureCall)))
