"""Runs seeded allocation programs on the real allocator: python bench/record_allocator.py OUT.json.xz

Each row of a program is [action, block, size, stream, pool, address, allocated, reserved], with the last three as
they were after the action. An allocation that ran out of memory has address 0. The rows of the pinned host
allocator are [action, size, reserved].
"""

from __future__ import annotations

import contextlib
import json
import lzma
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from allocation_programs import LENDING_POOL, MIB, STREAMS, UNSPLIT_POOL, Action, program

CAP = 900 * MIB
ACTIONS = 2500
SETTINGS = (
    "backend:native",
    "max_split_size_mb:32",
    "max_split_size_mb:48,max_non_split_rounding_mb:64",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:[4:8,32:2,>:16]",
    "garbage_collection_threshold:0.6",
    "large_segment_size_mb:32",
    "expandable_segments:True",
    "expandable_segments:True,max_split_size_mb:64",
    "expandable_segments:True,garbage_collection_threshold:0.7,roundup_power2_divisions:2",
)
SETTINGS_WITH_POOLS = (
    "backend:native",
    "garbage_collection_threshold:0.6,max_split_size_mb:64",
    "expandable_segments:True",
)
# (settings, cap, private pools)
CASES = [
    *((settings, cap, False) for settings in SETTINGS for cap in (0, CAP)),
    *((settings, cap, True) for settings in SETTINGS_WITH_POOLS for cap in (0, 2 * CAP)),
    ("per_process_memory_fraction:0.012,garbage_collection_threshold:0.8", 0, False),
]


class Machine:
    def __init__(self) -> None:
        self.streams = [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(STREAMS - 1))]
        self.pools: dict[int, torch.cuda.MemPool] = {}
        self.tensors: dict[int, torch.Tensor] = {}

    def allocate(self, action: Action) -> int:
        if action.pool and action.pool not in self.pools:
            kind = {"use_on_oom": action.pool == LENDING_POOL, "no_split": action.pool == UNSPLIT_POOL}
            self.pools[action.pool] = torch.cuda.MemPool(**kind)
        pool = torch.cuda.use_mem_pool(self.pools[action.pool]) if action.pool else contextlib.nullcontext()
        with contextlib.suppress(torch.OutOfMemoryError), pool, torch.cuda.stream(self.streams[action.stream]):
            self.tensors[action.block] = torch.empty(action.size, dtype=torch.uint8, device="cuda")
            return self.tensors[action.block].data_ptr()
        return 0

    def run(self, action: Action) -> int | None:
        """The new block's address, or 0; None for an action on something that does not exist."""
        # With the device idle, every stream's use of a block has ended by the next allocation.
        torch.cuda.synchronize()
        if action.name == "allocate":
            return self.allocate(action)
        if action.name == "empty_cache":
            torch.cuda.empty_cache()
        elif action.name == "release_pool":
            return None if self.pools.pop(action.pool, None) is None else 0
        elif action.block not in self.tensors:
            return None
        elif action.name == "free":
            del self.tensors[action.block]
        else:
            self.tensors[action.block].record_stream(self.streams[action.stream])
        return 0


def record(seed: int) -> dict[str, Any]:
    settings, cap, private_pools = CASES[seed]
    total = torch.cuda.mem_get_info()[1]
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap / total)
    fraction = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.memory._record_memory_history(context=None)
    machine = Machine()
    rows = [
        [*action, address, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]
        for action in program(seed, ACTIONS, private_pools)
        if (address := machine.run(action)) is not None
    ]
    if fraction == 1 and torch.cuda.memory_stats()["num_alloc_retries"]:
        sys.exit("the card filled up, so this was not a run without a cap: leave the GPU to this script")
    history = torch.cuda.memory._snapshot()["device_traces"][0]
    segments = [event["addr"] for event in history if event["action"] == "segment_alloc"]
    return {
        "allocator": settings,
        "cap": int(fraction * total) if fraction < 1 else 0,
        "segments": segments,
        "rows": rows,
    }


def record_pinned() -> list[list[Any]]:
    tensors, rows = {}, []
    for action in program(len(CASES), 400):
        if action.name == "allocate":
            tensors[action.block] = torch.empty(action.size, dtype=torch.uint8, pin_memory=True)
        if action.name in ("allocate", "free"):
            size = len(tensors[action.block] if action.name == "allocate" else tensors.pop(action.block))
            rows.append([action.name, size, torch.cuda.host_memory_stats()["allocated_bytes.current"]])
    return rows


def record_apart(seed: int) -> dict[str, Any] | None:
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": CASES[seed][0]}
    done = subprocess.run(
        [sys.executable, __file__, "--one", str(seed)], env=environment, stdout=subprocess.PIPE, check=False
    )
    if not done.stdout:
        print(f"not recorded: {CASES[seed]}", file=sys.stderr)
    return json.loads(done.stdout or "null")


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        print(json.dumps(record(int(sys.argv[2]))))
    else:
        with ThreadPoolExecutor(7) as pool:
            programs = list(filter(None, pool.map(record_apart, range(len(CASES)))))
        torch.cuda.init()
        document = {"torch": torch.__version__, "programs": programs, "pinned": record_pinned()}
        Path(sys.argv[1]).write_bytes(lzma.compress(json.dumps(document).encode()))
