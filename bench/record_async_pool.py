"""Runs allocation programs on the driver's stream-ordered pool: python bench/record_async_pool.py OUT.json.xz [LOG...]

The programs are seeded ones, and the requests in the given allocator logs. Each row is
[action, block, size, stream, address, used, reserved]. An allocation that ran out of memory has address 0.
"""

from __future__ import annotations

import json
import lzma
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from allocation_programs import MIB, STREAMS, Action, program
from cuda.bindings import driver as cuda

KEEP_EVERYTHING = 2**64 - 1
Attribute = cuda.CUmemPool_attribute


def check(result: tuple[Any, ...]) -> Any:
    if result[0] != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(result[0])
    return result[-1]


def record(actions: Iterable[Action], threshold: int = KEEP_EVERYTHING, room: int = 0) -> dict[str, Any]:
    """With `room`, all but so many bytes of the card are taken first."""
    properties = cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    pool = check(cuda.cuMemPoolCreate(properties))
    check(cuda.cuMemPoolSetAttribute(pool, Attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cuda.cuuint64_t(threshold)))
    streams = [0, *(check(cuda.cuStreamCreate(1)) for _ in range(STREAMS - 1))]
    ballast = check(cuda.cuMemAlloc(cuda.cuMemGetInfo()[1] - room)) if room else None
    capacity, live, rows = cuda.cuMemGetInfo()[1], {}, []
    for name, block, size, stream, _ in actions:
        address = 0
        if name == "allocate":
            status, pointer = cuda.cuMemAllocFromPoolAsync(size, pool, streams[stream])
            if status != cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                address = int(check((status, pointer)))
                live[block] = address, streams[stream]
        elif name == "free" and block in live:
            check(cuda.cuMemFreeAsync(*live.pop(block)))
        elif name in ("synchronize", "trim"):
            check(cuda.cuCtxSynchronize())
            if name == "trim":
                check(cuda.cuMemPoolTrimTo(pool, size))
        else:
            continue
        counters = (Attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT, Attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
        rows.append(
            [name, block, size, stream, address, *(int(check(cuda.cuMemPoolGetAttribute(pool, c))) for c in counters)]
        )
    for address, stream in live.values():
        check(cuda.cuMemFreeAsync(address, stream))
    check(cuda.cuCtxSynchronize())
    check(cuda.cuMemPoolDestroy(pool))
    if ballast:
        check(cuda.cuMemFree(ballast))
    return {"threshold": min(threshold, 1 << 60), "capacity": capacity, "rows": rows}


def seeded(seed: int, streams: int, trims: bool = False, synchronizes: bool = False) -> Iterator[Action]:
    for action in program(seed, 1500):
        if action.name == "empty_cache" and trims:
            yield Action("trim", size=seed % 2 * 1000 * MIB)
        elif action.name == "record_stream" and synchronizes:
            yield Action("synchronize")
        else:
            yield action._replace(stream=action.stream % streams)


def logged(log: Path) -> Iterator[Action]:
    blocks = {}
    for number, (action, address, size, _) in enumerate(json.loads(lzma.decompress(log.read_bytes()))["events"]):
        if action == "alloc":
            blocks[address] = number
            yield Action("allocate", number, size)
        elif action == "free_requested":
            yield Action("free", blocks.pop(address))


if __name__ == "__main__":
    check(cuda.cuInit(0))
    check(cuda.cuCtxSetCurrent(check(cuda.cuDevicePrimaryCtxRetain(0))))
    programs = {log.name.split(".")[0]: record(logged(log)) for log in map(Path, sys.argv[2:])}
    for seed in range(2):
        programs |= {
            f"one stream {seed}": record(seeded(seed, 1)),
            f"synchronized {seed}": record(seeded(seed, 1, synchronizes=True)),
            f"three streams {seed}": record(seeded(seed, STREAMS, synchronizes=bool(seed))),
            f"trimmed {seed}": record(seeded(seed, 1, trims=True)),
            f"threshold {seed}": record(seeded(seed, 1, synchronizes=True), threshold=seed * 1500 * MIB),
            f"full card {seed}": record(seeded(seed, 1, synchronizes=bool(seed)), room=1200 * MIB),
        }
    Path(sys.argv[1]).write_bytes(lzma.compress(json.dumps(programs).encode(), preset=1))
