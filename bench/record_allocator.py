"""Runs seeded allocation programs on the real allocator: python bench/record_allocator.py OUT.json.xz

Each row of a program is [action, block, size, stream, address, allocated, reserved], with the last three as they
were after the action. An allocation that ran out of memory has address 0.
"""

from __future__ import annotations

import json
import lzma
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import Any

MIB = 1 << 20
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


def program(seed: int) -> Iterator[tuple[str, int, int, int]]:
    random, live = Random(seed), []
    for block in range(ACTIONS):
        draw = random.random()
        if draw < 0.004:
            yield "empty_cache", 0, 0, 0
        elif live and draw < 0.06:
            yield "record_stream", random.choice(live), 0, random.randrange(3)
        elif live and draw < 0.15 + 0.35 * len(live) / 70:
            yield "free", live.pop(random.randrange(len(live))), 0, 0
        else:
            live.append(block)
            size = int(2 ** random.uniform(*random.choice(((0, 21), (19, 25), (23, 27.5)))))
            yield (
                "allocate",
                block,
                max(1, size) if random.random() < 0.7 else -(-size // MIB) * MIB,
                random.choice((0, 0, 1, 2)),
            )


def record(seed: int, cap: int) -> dict[str, Any]:
    import torch

    total = torch.cuda.mem_get_info()[1]
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap / total)
    torch.cuda.memory._record_memory_history(context=None)
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    tensors, rows = {}, []
    for action, block, size, stream in program(seed):
        # With the device idle, every stream's use of a block has ended by the next allocation.
        torch.cuda.synchronize()
        address = 0
        if action == "allocate":
            try:
                with torch.cuda.stream(streams[stream]):
                    tensors[block] = torch.empty(size, dtype=torch.uint8, device="cuda")
                address = tensors[block].data_ptr()
            except torch.OutOfMemoryError:
                pass
        elif action == "empty_cache":
            torch.cuda.empty_cache()
        elif block not in tensors:
            continue
        elif action == "free":
            del tensors[block]
        else:
            tensors[block].record_stream(streams[stream])
        rows.append([action, block, size, stream, address, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()])
    if not cap and torch.cuda.memory_stats()["num_alloc_retries"]:
        sys.exit("the card filled up, so this was not a run without a cap: leave the GPU to this script")
    history = torch.cuda.memory._snapshot()["device_traces"][0]
    segments = [event["addr"] for event in history if event["action"] == "segment_alloc"]
    return {"cap": int(cap / total * total), "torch": torch.__version__, "segments": segments, "rows": rows}


def record_apart(case: tuple[int, tuple[str, int]]) -> dict[str, Any]:
    seed, (settings, cap) = case
    command = [sys.executable, __file__, "--one", str(seed), str(cap)]
    output = subprocess.check_output(command, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": settings})
    return {"allocator": settings, **json.loads(output)}


if __name__ == "__main__":
    if sys.argv[1] == "--one":
        print(json.dumps(record(int(sys.argv[2]), int(sys.argv[3]))))
    else:
        with ThreadPoolExecutor(6) as pool:
            cases = enumerate((settings, cap) for settings in SETTINGS for cap in (0, CAP))
            Path(sys.argv[1]).write_bytes(lzma.compress(json.dumps(list(pool.map(record_apart, cases))).encode()))
