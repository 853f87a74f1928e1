"""Measures the figures of a profile in ops/gpu_profile.cpp, on the local GPU."""

from __future__ import annotations

import json
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F


def seconds(action: Callable[[], object], repeats: int = 10) -> float:
    action()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def outside_allocator_mib() -> float:
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved()) / 2**20


def context_sizes() -> dict[str, float]:
    """Kernels load on first use, so the context grows with the kinds of op that have run."""
    sizes = {"empty": outside_allocator_mib()}
    x = torch.randn(8, 64, 64, 64, device="cuda", requires_grad=True)
    stages = {
        "matmul": lambda: x @ x,
        "attention": lambda: F.scaled_dot_product_attention(x, x, x),
        "convolution": lambda: F.batch_norm(F.conv2d(x, x[..., :3, :3]), None, None, training=True),
        "loss": lambda: F.cross_entropy(F.layer_norm(x, (64,)).flatten(1), x[:, 0, 0, 0].abs().long()),
    }
    for name, stage in stages.items():
        for mixed in (False, True):
            with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
                stage().sum().backward()
        sizes[name] = outside_allocator_mib()
    torch.optim.AdamW([x]).step()
    return sizes | {"optimizer": outside_allocator_mib()}


def rates() -> dict[str, float]:
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    device, other = (torch.empty(1 << 30, dtype=torch.uint8, device="cuda") for _ in range(2))
    host = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    gigabytes = device.nbytes / 1e9
    return {
        "half_tflops": 2 * 8192**3 / seconds(lambda: matrix @ matrix) / 1e12,
        "memory_gb_per_second": 2 * gigabytes / seconds(lambda: device.copy_(other)),
        "to_device_gb_per_second": gigabytes / seconds(lambda: device.copy_(host, non_blocking=True)),
        "to_host_gb_per_second": gigabytes / seconds(lambda: host.copy_(device, non_blocking=True)),
    }


if __name__ == "__main__":
    identity = {"name": torch.cuda.get_device_name(), "total_memory": torch.cuda.mem_get_info()[1]}
    print(json.dumps(identity | {"context_mib": context_sizes()} | rates()))
