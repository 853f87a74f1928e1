"""The versions of torch and of the libraries under it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch


class Versions(NamedTuple):
    """A CPU build of torch has empty `cuda` and `cudnn`."""

    torch: str
    cuda: str
    cudnn: str


@functools.cache
def installed_versions() -> Versions:
    """Call it once before the virtual device starts, which would answer with the cuDNN that it models."""
    cudnn = getattr(torch._C, "_cudnn", None)
    release = str(torch.__version__).partition("+")[0]
    return Versions(release, torch.version.cuda or "", str(cudnn.getVersionInt() if cudnn else ""))
