"""The Python half of the virtual GPU. It relies on torch's private names: check these files at each torch release."""

from __future__ import annotations

import functools

from memplan._formats.gpu_profile import GpuProfile
from memplan._worker.device import (
    cuda_device,
    cuda_graphs,
    cuda_queries,
    foreign_kernels,
    meta_kernels,
    serialization,
    sparse,
)


@functools.cache
def _patch_torch() -> None:
    for part in (cuda_device, cuda_graphs, cuda_queries, foreign_kernels, meta_kernels, serialization, sparse):
        part.install()


def install_device(gpu: GpuProfile) -> None:
    """The warm worker calls this for each job. Torch is patched once, and only the GPU's description changes."""
    cuda_device.describe(gpu)
    _patch_torch()
