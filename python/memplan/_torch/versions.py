"""The versions of torch and of the libraries under it."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Versions(NamedTuple):
    """A CPU build of torch has empty `cuda` and `cudnn`."""

    torch: str
    cuda: str
    cudnn: str


def installed_versions() -> Versions:
    # Not torch.backends.cudnn.version(), which the virtual device answers.
    cudnn = getattr(torch._C, "_cudnn", None)
    release = torch.__version__.partition("+")[0]
    return Versions(release, torch.version.cuda or "", str(cudnn.getVersionInt() if cudnn else ""))
