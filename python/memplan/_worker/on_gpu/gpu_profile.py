"""The worker that measures the local GPU's context and rates."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from memplan._base.processes import Channel
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.messages import CardMeasured, Problem
from memplan._gpus.catalog import profile_name

_COPY_BYTES = 512 << 20
_MATRIX_SIDE = 8192
_CONTEXT_MARGIN = 128 << 20
# On a shared host, launches slow by half for seconds at a time, so they are timed for longer than that.
_LAUNCHING_SECONDS = 5


def _seconds(action: Callable[[], object], repeats: int = 10) -> float:
    action()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def _outside_allocator(half: torch.dtype) -> int:
    """Kernels load on first use, so this first runs the kinds of op that a training step has."""
    x = torch.randn(8, 64, 64, 64, device="cuda", requires_grad=True)
    for mixed in (False, True):
        with torch.autocast("cuda", half, enabled=mixed):
            results = (
                x @ x,
                F.scaled_dot_product_attention(x, x, x),
                F.batch_norm(F.conv2d(x, x[..., :3, :3]), None, None, training=True),
                F.cross_entropy(F.layer_norm(x, (64,)).flatten(1), x[:, 0, 0, 0].abs().long()),
            )
        torch.autograd.backward([result.sum() for result in results])
    torch.optim.AdamW([x]).step()
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def microseconds_per_op(seconds: float) -> float:
    """For a forward pass whose kernels are too short to matter."""
    x, weight, bias = (torch.ones(shape, device="cuda", requires_grad=True) for shape in ((64, 64), (64, 64), 64))
    layers, ops_in_layer = 16, 4

    def forward() -> None:
        hidden = x
        for _ in range(layers):
            hidden = hidden + F.gelu(F.linear(F.layer_norm(hidden, (64,)), weight, bias))

    rounds, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        rounds.append(_seconds(forward, 1))
    return statistics.fmean(rounds) / (layers * ops_in_layer) * 1e6


def _rates(half: torch.dtype) -> dict[str, float]:
    matrix = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, device="cuda", dtype=half)
    device, other = (torch.empty(_COPY_BYTES, dtype=torch.uint8, device="cuda") for _ in range(2))
    host, second_host = (torch.empty(_COPY_BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2))
    gigabytes, side = _COPY_BYTES / 1e9, torch.cuda.Stream()

    def both_ways() -> None:
        device.copy_(host, non_blocking=True)
        with torch.cuda.stream(side):
            second_host.copy_(other, non_blocking=True)

    weights = torch.zeros(_COPY_BYTES // 2, dtype=torch.bfloat16)
    weights.grad = torch.ones_like(weights)
    optimizer = torch.optim.AdamW([weights], fused=True)
    return {
        "half_tflops": 2 * _MATRIX_SIDE**3 / _seconds(lambda: matrix @ matrix) / 1e12,
        "memory_gb_per_second": 2 * gigabytes / _seconds(lambda: device.copy_(other)),
        "to_device_gb_per_second": gigabytes / _seconds(lambda: device.copy_(host, non_blocking=True)),
        "to_host_gb_per_second": gigabytes / _seconds(lambda: host.copy_(device, non_blocking=True)),
        "both_ways_gb_per_second": 2 * gigabytes / _seconds(both_ways),
        "host_giga_updates_per_second": weights.numel() / _seconds(optimizer.step, 3) / 1e9,
    }


def _measure() -> GpuProfile:
    card = torch.cuda.get_device_properties(0)
    half, total_memory = torch.bfloat16 if card.major >= 8 else torch.float16, torch.cuda.mem_get_info()[1]
    return GpuProfile(
        name=profile_name(card.name, total_memory),
        device_name=card.name,
        major=card.major,
        minor=card.minor,
        multiprocessors=card.multi_processor_count,
        threads_per_multiprocessor=card.max_threads_per_multi_processor,
        total_memory=total_memory,
        context=_outside_allocator(half),
        context_margin=_CONTEXT_MARGIN,
        measured=True,
        host_microseconds_per_op=microseconds_per_op(_LAUNCHING_SECONDS),
        **_rates(half),
    )


def main(channel: Channel) -> None:
    try:
        channel.send(CardMeasured(_measure()))
    except Exception as error:
        channel.send(Problem(str(error).partition("\n")[0]))
