"""The workers' uses of torch's private Python names. Check these files at each torch release."""

from __future__ import annotations

from memplan._gpu_profile import GpuProfile
from memplan._worker.torch_internals import cuda_device, foreign_kernels, meta_kernels, serialization

_installed = False


def install_all(gpu: GpuProfile) -> None:
    global _installed
    cuda_device.describe(gpu)
    if not _installed:
        _installed = True
        for part in (cuda_device, foreign_kernels, meta_kernels, serialization):
            part.install()
