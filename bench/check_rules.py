"""Holds the rules against measured footprints, with no GPU: python bench/check_rules.py MEASURED.xz... [--show OP]"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import lzma
import re
import statistics
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch  # noqa: F401  (loads the libraries that _tracer links to)
from memplan._gpus.catalog import find_gpu
from memplan._native import _tracer
from memplan._worker.device import meta_kernels

TENSOR = re.compile(r"\[([\d,]*)\]\{([\d,]*)\}")


def normalized(footprint: str) -> str:
    """Without what cannot affect memory: strides of dimensions that have no extent, and repeated cuBLAS calls."""

    def tensor(match: re.Match[str]) -> str:
        sizes = match[1].split(",")
        strides = [stride for size, stride in zip(sizes, match[2].split(","), strict=True) if size != "1"]
        return f"[{match[1]}]{{{'' if '0' in sizes else ','.join(strides)}}}"

    before, blas, after = TENSOR.sub(tensor, footprint).replace("? ", " ").partition("blas ")
    return before + blas + after.replace("blas ", "")


def peak(footprint: str, upper: bool = False) -> int:
    sizes, live, most = [], 0, 0
    for step in footprint.partition("=>")[0].split():
        if step[0] == "+":
            sizes.append(int(step.strip("+?").split("..")[-1 if upper else 0]))
            live += sizes[-1]
        elif step[0] == "-":
            live -= sizes[int(step[1:])]
        most = max(most, live)
    return most


@dataclasses.dataclass
class Comparison:
    call: str
    measured: str
    modelled: str
    is_estimate: bool

    @property
    def op(self) -> str:
        return self.call.partition("(")[0]

    @property
    def is_exact(self) -> bool:
        return normalized(self.measured) == normalized(self.modelled)


def compare(paths: Iterable[Path]) -> Iterator[Comparison]:
    meta_kernels.install()
    h100 = find_gpu("h100")
    warnings.simplefilter("ignore")
    for path in paths:
        for line in lzma.decompress(path.read_bytes()).decode().splitlines():
            call, measured = line.split("\t")[:2]
            # Its shapes depend on values, which only a trace has.
            if not call.startswith("aten::nonzero("):
                yield Comparison(call, measured, *_tracer.model(call, h100))


def summarize(rows: list[Comparison]) -> None:
    ruled = [row for row in rows if not row.is_estimate]
    misses = collections.Counter(row.op for row in ruled if not row.is_exact)
    under = sum(peak(row.modelled) < peak(row.measured) for row in ruled)
    print(f"ruled: {len(ruled) - misses.total()} of {len(ruled)} calls exact, {under} with too low a peak")
    print("  misses:", ", ".join(f"{op} {count}" for op, count in misses.most_common()))
    for kind in ("convolution", "_cudnn_rnn"):
        estimated = [row for row in rows if row.is_estimate and kind in row.op and peak(row.measured)]
        if len(estimated) > 1:
            errors = [abs(peak(row.modelled) / peak(row.measured) - 1) for row in estimated]
            bounded = statistics.mean(peak(row.modelled, upper=True) >= peak(row.measured) for row in estimated)
            print(
                f"{kind}: {len(estimated)} estimated; error in the peak: median {statistics.median(errors):.2%}, "
                f"90th percentile {statistics.quantiles(errors, n=10)[-1]:.1%}; within the upper bound {bounded:.1%}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", type=Path, nargs="+")
    parser.add_argument("--show", metavar="OP", help="print this op's inexact calls")
    options = parser.parse_args()
    rows = list(compare(options.measured))
    summarize(rows)
    for row in rows:
        if row.op == options.show and not row.is_exact:
            print(f"{row.call}\n  measured {row.measured}\n  modelled {row.modelled}")
