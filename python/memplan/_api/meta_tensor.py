"""memplan.MetaTensor: the memory of single ops, in the caller's own process."""

from __future__ import annotations

import atexit
import functools
import warnings
from typing import Self

import torch

from memplan._formats.measurements import Platform
from memplan._gpus.cache import Cache
from memplan._gpus.catalog import choose_gpu, local_gpu_name
from memplan._torch.build_check import check_torch
from memplan._torch.versions import installed_versions
from memplan._tracing.probe import Probe, Unmeasurable

check_torch()
from memplan._native import _tracer  # noqa: E402


class _Measurements:
    """The cache, filled from the local GPU if there is one."""

    def __init__(self) -> None:
        self.gpu = choose_gpu(None)[0]
        self._cache = Cache()
        platform = self._cache.closest_platform(Platform(self.gpu.device_name, *installed_versions()))
        self._known = self._cache.read(platform) if platform else {}
        self._can_measure = torch.backends.cuda.is_built() and local_gpu_name() is not None

    @functools.cached_property
    def _probe(self) -> Probe:
        probe = Probe()
        atexit.register(probe.close)
        return probe

    def find(self, call: str) -> tuple[str, str, float] | None:
        if call not in self._known and self._can_measure:
            try:
                self._known[call] = self._probe.measure(call)
                self._cache.store([(self._probe.platform, call, self._known[call])])
            except Unmeasurable as error:
                warnings.warn(f"could not measure {call}, so it is modelled: {error}", stacklevel=2)
        found = self._known.get(call)
        return (found.first, found.steady, found.seconds) if found else None


@functools.cache
def _configure() -> None:
    measurements = _Measurements()
    _tracer.configure_meta_tensors(measurements.gpu, measurements.find)


class MetaTensor(torch.Tensor):
    """A tensor's sizes, strides and dtype. Ops on it give the right shapes and move a model of the GPU's allocator.

    On a machine with a GPU, the first call of each signature is measured and cached. Without one, rules model an H100.
    """

    def __new__(cls, tensor: torch.Tensor) -> Self:
        _configure()
        elements = tensor.untyped_storage().nbytes() // tensor.element_size()
        memory = _tracer.in_meta_tensor_scope(lambda: torch.empty(elements, dtype=tensor.dtype, device="meta"))
        wrapped: Self = memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).as_subclass(cls)
        return wrapped

    def __init__(self, tensor: torch.Tensor) -> None:
        """Everything happens in __new__, as for any tensor."""

    @staticmethod
    def current_memory() -> int:
        """As torch.cuda.memory_allocated would be, without cuBLAS's persistent workspaces."""
        return _tracer.meta_memory()

    @staticmethod
    def current_peak_memory() -> int:
        """The most that current_memory has been since the last reset."""
        return _tracer.meta_peak_memory()

    @staticmethod
    def reset_peak_memory() -> None:
        _tracer.reset_meta_peak_memory()

    @staticmethod
    def cached_calls(op: str | None = None) -> dict[str, str]:
        """The footprint of each call so far, of every op or of one such as "mm"."""
        calls = _tracer.meta_calls().items()
        return {call: text for call, text in calls if op is None or call.startswith((f"aten::{op}(", f"aten::{op}."))}
