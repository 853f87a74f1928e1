"""Records the real peaks of seeded matrix products: python bench/record_matmuls.py OUT.json.xz

Each case is [op, dtype, operands, peak above the operands]; an operand is [elements stored, sizes, strides, offset].
"""

from __future__ import annotations

import json
import lzma
import sys
from pathlib import Path
from random import Random
from typing import Any

import torch
from op_cases.general import matmul_operands


def record(seed: int) -> list[Any]:
    torch.cuda.empty_cache()
    op, operands = matmul_operands(Random(f"recorded matmul {seed}"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    getattr(torch, op)(*operands)
    layouts = [
        [t.untyped_storage().nbytes() // t.element_size(), t.shape, t.stride(), t.storage_offset()] for t in operands
    ]
    return [op, str(operands[0].dtype).removeprefix("torch."), layouts, torch.cuda.max_memory_allocated() - before]


if __name__ == "__main__":
    # Takes cuBLAS's persistent workspaces first.
    torch.addmm(*(torch.zeros(sizes, device="cuda") for sizes in (8, (8, 8), (8, 8))))
    Path(sys.argv[1]).write_bytes(lzma.compress(json.dumps([record(seed) for seed in range(500)]).encode()))
