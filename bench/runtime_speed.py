"""Times the runtime's copies beside raw cudaMemcpy, on a GPU: python bench/runtime_speed.py"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from cuda.bindings import runtime as cudart
from memplan import runtime

MIB = 1 << 20


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def raw_copy(to: int, source: int, size: int) -> None:
    (status,) = cudart.cudaMemcpy(to, source, size, cudart.cudaMemcpyKind.cudaMemcpyDefault)
    # From pageable memory, cudaMemcpy returns before the last piece has arrived.
    cudart.cudaStreamSynchronize(0)
    assert status == cudart.cudaError_t.cudaSuccess


def time_copies(size: int) -> None:
    device, pageable = runtime.DeviceArray.raw(size), np.ones(size, np.uint8)
    pinned = runtime.DeviceArray.raw(size, "pinned")
    for name, host, address in (("pinned", pinned, pinned.ptr), ("NumPy", pageable, pageable.ctypes.data)):
        for direction, ours, ends in (
            ("in", device.copy_from, (device.ptr, address)),
            ("out", device.copy_to, (address, device.ptr)),
        ):
            ratios = [seconds(lambda: ours(host)) / seconds(lambda: raw_copy(*ends, size)) for _ in range(21)]  # noqa: B023
            print(
                f"{size // MIB:4} MiB, {name:6} {direction:3}: {statistics.median(ratios):.3f} times cudaMemcpy's time"
            )


def time_chunk_store(size: int = 64 * MIB, chunks: int = 16, rounds: int = 12) -> None:
    slots, stream = runtime.DeviceArray.raw(4 * size), runtime.Stream.view(0)
    store = runtime.ChunkStore(size, chunks, slots)
    home = store.on_host(0)
    raw = size / min(seconds(lambda: raw_copy(slots.ptr, home.ptr, size)) for _ in range(20))
    store.set_order(range(chunks), 2)
    left = torch.randn(8192, 4096, device="cuda", dtype=torch.bfloat16)

    def stream_through() -> None:
        for chunk in [*range(chunks)] * rounds:
            weights = torch.from_dlpack(slots)[store.acquire(chunk, stream).ptr - slots.ptr :][:size]
            left @ weights.view(torch.bfloat16).view(4096, -1)
            store.release(chunk, stream)
        runtime.Device().synchronize()

    stream_through()
    loads, elapsed = store.loads, seconds(stream_through)
    rate = (store.loads - loads) * size / elapsed
    print(f"chunk store, feeding a GEMM: {rate / 1e9:.1f} GB/s, {rate / raw:.1%} of raw pinned copies")


if __name__ == "__main__":
    for mebibytes in (32, 256):
        time_copies(mebibytes * MIB)
    time_chunk_store()
