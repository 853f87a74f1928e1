"""Writes ops/profiles/convolutions.txt: python bench/tabulate_convolutions.py MEASURED.xz... (from sweep.py)"""

from __future__ import annotations

import collections
import lzma
import re
import sys
from collections.abc import Iterator
from pathlib import Path

TABLE = Path(__file__).parents[1] / "ops/profiles/convolutions.txt"
HEADER = """\
# cuDNN 9.19 convolution workspaces, measured on an H100 and an H200. Written by bench/tabulate_convolutions.py.
# dtype channels_last choice batch inputs outputs groups input(3) output(3) kernel(3) stride dilation,
# then bytes for the forward pass, the input's gradient and the weight's; -1 if not measured.
"""
DTYPES = {"f16": 5, "f32": 6, "bf16": 15}
HEURISTIC, DETERMINISTIC, NO_TF32, BENCHMARK = range(4)
TENSOR = re.compile(r"(\w+)\[([\d,]*)\]\{([\d,]*)\}")


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def spatial(sizes: list[int]) -> list[int]:
    return [1, 1, *sizes[2:]][-3:]


def workspaces(footprint: str) -> list[int]:
    """For each result that has a block: the size of the first workspace that follows it, or 0."""
    steps, results = footprint.split("=> ")
    allocations = [step for step in steps.split() if step.startswith("+")]
    blocks = [int(block) for block in re.findall(r"#(\d+)", results)]
    spans = [allocations[block + 1 : min((b for b in blocks if b > block), default=None)] for block in blocks]
    return [next((int(step[1:-1]) for step in span if step.endswith("?")), 0) for span in spans]


def measurements(call: str, steady: str, first: str = "") -> Iterator[tuple[tuple[int, ...], int, int]]:
    """(convolution, pass, bytes) for each pass that the call ran."""
    op = call.partition("(")[0].removeprefix("aten::")
    tensors = [(numbers(sizes), numbers(strides)) for _, sizes, strides in TENSOR.findall(call + steady)]
    options = re.findall(r"\([^()]*\)|\w+", call.rpartition("}")[2].partition(")|")[0])
    dtype = call.partition("(")[2].partition("[")[0]
    if op == "convolution_backward":
        (output, _), (data, _), (weight, _) = tensors[:3]
        _, stride, _, dilation, transposed, _, groups, wanted = options[:8]
        passes = [
            number
            for number, on in zip((int(transposed == "false"), 2), wanted.split(","), strict=False)
            if "true" in on
        ]
        made = tensors[3:5]
        if weight[0] > 1 and weight[1] == 1 and re.search(r"=> \([^#]*#1,[^#]*#0", steady):
            return  # PyTorch's own depthwise kernel, which makes the weight's gradient first
    elif op in ("cudnn_convolution", "cudnn_convolution_transpose"):
        (data, _), (weight, _), (output, _) = tensors[:3]
        transposed = str(op.endswith("transpose")).lower()
        stride, dilation, groups = options[1 + (transposed == "true") :][:3]
        passes, made = [int(transposed == "true")], tensors[2:3]
    else:
        return
    if transposed == "true":
        data, output = output, data
    last = any(len(sizes) > 3 and strides[-1] > 1 and strides[1] == 1 for sizes, strides in made)
    choice = DETERMINISTIC if "deterministic" in call else HEURISTIC
    choice = NO_TF32 if dtype == "f32" and "|tf32" not in call else choice
    choice = BENCHMARK if "benchmark" in call else choice
    if choice == BENCHMARK and not first:
        return
    key = (DTYPES[dtype], int(last), choice, data[0], data[1], output[1], int(groups), *spatial(data), *spatial(output),
           *spatial(weight), numbers(stride)[-1], numbers(dilation)[-1])  # fmt: skip
    for number, size in zip(passes, workspaces(first or steady), strict=False):
        yield key, number, size


if __name__ == "__main__":
    table: dict[tuple[int, ...], list[int]] = collections.defaultdict(lambda: [-1, -1, -1])
    for path in sys.argv[1:]:
        for line in lzma.decompress(Path(path).read_bytes()).decode().splitlines():
            for key, number, size in measurements(*line.split("\t")):
                table[key][number] = size
    TABLE.write_text(HEADER + "".join(" ".join(map(str, (*key, *table[key]))) + "\n" for key in sorted(table)))
    print(f"{len(table)} convolutions, {TABLE.stat().st_size} bytes")
