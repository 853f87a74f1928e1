"""Asks cuDNN for RNN workspace sizes, as PyTorch does: python bench/record_rnn_workspaces.py OUT.xz [FIRST_SEED]

Each line is: cell, cuDNN's dtype, its math type, directions, layers, training, packed, batch, steps, inputs, hidden,
projection, then the bytes of the workspace and of the reserve. Each seed varies one size at a time.
"""

from __future__ import annotations

import ctypes
import itertools
import lzma
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

import torch
from op_cases.operands import length

SECONDS = 40
LSTM = 2
FLOAT, HALF, BFLOAT = 0, 2, 9
DEFAULT_MATH, TENSOR_MATH, FMA_MATH = 0, 1, 3
SIZES = {"batch": (512, 1), "steps": (1024, 1), "inputs": (4096, 1), "hidden": (4096, 8), "layers": (8, 1)}


class Cudnn:
    def __init__(self) -> None:
        torch.nn.LSTM(8, 8).cuda()(torch.zeros(1, 1, 8, device="cuda"))
        self.library = ctypes.CDLL("libcudnn.so.9")
        kinds = ("", "RNNDescriptor", "RNNDataDescriptor", "DropoutDescriptor")
        self.handle, self.network, self.data, self.dropout = handles = [ctypes.c_void_p() for _ in kinds]
        for kind, handle in zip(kinds, handles, strict=True):
            self.call(f"Create{kind}", ctypes.byref(handle))
        self.call(
            "SetDropoutDescriptor",
            self.dropout,
            self.handle,
            ctypes.c_float(0),
            None,
            ctypes.c_size_t(0),
            ctypes.c_size_t(0),
        )

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, f"cudnn{name}")(*arguments):
            raise RuntimeError(f"cudnn{name}: {status}")

    def sizes(self, n: dict[str, int]) -> tuple[int, int]:
        self.call(
            "SetRNNDescriptor_v8", self.network, 0, n["cell"], 2, n["directions"] - 1, 0, n["dtype"], FLOAT, n["math"],
            n["inputs"], n["hidden"], n["projection"] or n["hidden"], n["layers"], self.dropout, 1 - n["packed"],
        )  # fmt: skip
        lengths = (ctypes.c_int * n["batch"])(*[n["steps"]] * n["batch"])
        self.call(
            "SetRNNDataDescriptor",
            self.data,
            n["dtype"],
            n["packed"],
            n["steps"],
            n["batch"],
            n["inputs"],
            lengths,
            None,
        )
        found = ctypes.c_size_t(), ctypes.c_size_t()
        self.call(
            "GetRNNTempSpaceSizes", self.handle, self.network, n["training"], self.data, *map(ctypes.byref, found)
        )
        return found[0].value, found[1].value


def networks(random: Random) -> Iterator[dict[str, int]]:
    dtype, math = random.choice(
        ((FLOAT, DEFAULT_MATH),) * 3 + ((HALF, TENSOR_MATH), (FLOAT, FMA_MATH), (BFLOAT, DEFAULT_MATH))
    )
    base = {
        "cell": random.choice((0, 1, LSTM, LSTM, LSTM, 3, 3)),
        "dtype": dtype,
        "math": math,
        "directions": random.choice((1, 2)),
    }
    base |= (
        {"layers": 1, "training": 1, "packed": 0}
        | {key: length(random, *SIZES[key]) for key in SIZES}
        | {"projection": 0}
    )
    yield base
    for key, bounds in SIZES.items():
        values = {base[key] + 1, base[key] * 2, *(length(random, *bounds) for _ in range(12))}
        yield from (base | {key: value} for value in sorted(values))
    yield from (base | change for change in ({"training": 0}, {"packed": 1}, {"directions": 3 - base["directions"]}))
    yield from (base | {"cell": cell} for cell in range(4))
    if base["cell"] == LSTM:
        yield base | {"projection": base["hidden"] // 2}


if __name__ == "__main__":
    cudnn, lines, deadline = Cudnn(), [], time.monotonic() + SECONDS
    for seed in itertools.count(int(sys.argv[2]) if len(sys.argv) > 2 else 0):
        if time.monotonic() > deadline or len(lines) > 200_000:
            break
        for network in networks(Random(seed)):
            try:
                lines.append(" ".join(map(str, (*network.values(), *cudnn.sizes(network)))) + "\n")
            except RuntimeError as error:
                print(network, error, file=sys.stderr)
    Path(sys.argv[1]).write_bytes(lzma.compress("".join(lines).encode()))
