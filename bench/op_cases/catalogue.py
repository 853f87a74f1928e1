"""Every op in PyTorch's own catalogue of test inputs (OpInfo), forward and backward."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from random import Random
from typing import Any

import torch

_SAMPLES_EACH = 4
# Their results depend on values that a probe's blank operands do not have.
_SKIPPED = (
    "sparse",
    "jiterator",
    "segment_reduce",
    "ctc_loss",
    "multilabel_margin",
    "unpool",
    "linalg.",
    "lu",
    "ormqr",
)


def samples(op: Any) -> Iterator[Any]:
    dtypes = op.supported_dtypes("cuda")
    dtype = next((d for d in (torch.float32, torch.long, torch.float16) if d in dtypes), None)
    if dtype is not None:
        trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
        found = list(itertools.islice(op.sample_inputs("cuda", dtype, requires_grad=trains), 60))
        for sample in Random(0).sample(found, min(len(found), _SAMPLES_EACH)):
            yield sample
            with contextlib.suppress(Exception):
                sample = sample.noncontiguous()
            yield sample


def run(op: Any, sample: Any) -> None:
    results = op(sample.input, *sample.args, **sample.kwargs)
    for result in results if isinstance(results, list | tuple) else [results]:
        if isinstance(result, torch.Tensor) and result.requires_grad:
            result.backward(torch.ones_like(result), retain_graph=True)


def catalogue(_: Random) -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if any(op.name.startswith(part) or (len(part) > 2 and part in op.name) for part in _SKIPPED):
            continue
        try:
            for sample in samples(op):
                run(op, sample)
        except Exception as error:
            print(f"{op.full_name}: {type(error).__name__}: {str(error)[:150]!r}", file=sys.stderr)


FAMILIES = {"catalogue": catalogue}
