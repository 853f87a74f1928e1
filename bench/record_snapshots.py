"""Runs out of memory in each of the ways that `memplan explain` knows: python bench/record_snapshots.py FOLDER

Each case leaves PyTorch's snapshot (NAME.pickle.xz), and its error text and counters (NAME.json).
"""

from __future__ import annotations

import json
import lzma
import os
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

MIB = 1 << 20
CAP = 1024 * MIB


def buffer(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def train(batch: int, steps: int, kept: list[torch.Tensor] | None = None) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        logits = model(torch.randn(batch, 1024, device="cuda"))
        logits.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if kept is not None:
            kept.append(logits.detach())


def fragment() -> None:
    scratch = [buffer(200 * MIB) for _ in range(4)]
    del scratch
    kept = [buffer(20 * MIB) for _ in range(40)][::10]
    kept.append(buffer(300 * MIB))


def share_streams_and_pools() -> None:
    side, pool = torch.cuda.Stream(), torch.cuda.MemPool()
    for size in range(3, 60, 7):
        with torch.cuda.stream(side):
            shared = buffer(size * MIB)
        shared.record_stream(torch.cuda.current_stream())
        with torch.cuda.use_mem_pool(pool):
            private = buffer(size * MIB)
        del shared, private
        buffer(2 * size * MIB)
    torch.cuda.empty_cache()
    train(1024, 2)


def meet_another_process() -> None:
    hog = "import torch, sys; x = torch.empty(torch.cuda.mem_get_info()[0] - (900 << 20), dtype=torch.uint8, device='cuda'); print(flush=True); sys.stdin.read()"  # noqa: E501
    with subprocess.Popen([sys.executable, "-c", hog], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        train(32768, 2)


# name: (program, cap, allocator settings, options of the recorder)
CASES = {
    "healthy": (lambda: train(4096, 4), 0, "", {}),
    "too_big": (lambda: train(32768, 2), CAP, "", {}),
    "fragmented": (fragment, CAP, "", {}),
    "leaking": (lambda: train(4096, 100, []), CAP, "", {}),
    "cut_off": (lambda: train(4096, 100, []), CAP, "", {"max_entries": 700}),
    "no_stacks": (lambda: train(32768, 2), CAP, "", {"context": None}),
    "cpp_stacks": (lambda: train(4096, 2), 0, "max_split_size_mb:32", {"stacks": "all"}),
    "expandable": (lambda: train(4096, 100, []), CAP, "expandable_segments:True", {"max_entries": 700}),
    "streams_and_pools": (share_streams_and_pools, 0, "", {}),
    "async": (lambda: train(32768, 2), CAP, "backend:cudaMallocAsync", None),
    "another_process": (meet_another_process, 0, "", {}),
}


def shorten_paths(snapshot: dict[str, Any]) -> None:
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    for record in (*snapshot["segments"], *blocks, *snapshot["device_traces"][0]):
        for frame in record.get("frames", ()):
            _, installed, name = frame["filename"].partition("site-packages/")
            frame["filename"] = f"/venv/site-packages/{name}" if installed else os.path.basename(frame["filename"])


def record(name: str, folder: Path) -> None:
    program, cap, _, options = CASES[name]
    if cap:
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    if options is not None:
        torch.cuda.memory._record_memory_history(**{"stacks": "python"} | options)

    def save(message: str) -> None:
        stats = torch.cuda.memory_stats()
        peaks = {f"peak_{key}": stats[f"{key}_bytes.all.peak"] for key in ("allocated", "reserved")}
        (folder / f"{name}.json").write_text(json.dumps({"message": message, "cap": cap, **peaks}) + "\n")
        if options is not None:
            snapshot = torch.cuda.memory._snapshot()
            shorten_paths(snapshot)
            (folder / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(snapshot)))

    try:
        program()
        save("")
    except torch.OutOfMemoryError as error:
        save(str(error))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        record(sys.argv[2], Path(sys.argv[1]))
    else:
        for name, case in CASES.items():
            environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": case[2]}
            subprocess.run([sys.executable, __file__, sys.argv[1], name], env=environment, check=True)
