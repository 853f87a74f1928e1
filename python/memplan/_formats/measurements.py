"""Measured ops, and the file in which `memplan cache export` carries them to another machine."""

from __future__ import annotations

import dataclasses
from typing import Annotated

from msgspec import Meta, Struct

from memplan._formats.codec import Document
from memplan._formats.common import Line
from memplan._formats.gpu_profile import GpuProfile


@dataclasses.dataclass(frozen=True)
class Platform:
    """The card and the libraries that a measurement holds for. A CPU build of torch has empty `cuda` and `cudnn`."""

    gpu: str  # as CUDA names it
    torch: str
    cuda: str
    cudnn: str

    def __str__(self) -> str:
        return f"{self.gpu}, torch {self.torch}, CUDA {self.cuda or 'none'}, cuDNN {self.cudnn or 'none'}"


@dataclasses.dataclass(frozen=True)
class Measurement:
    """The footprints of an op's first call and of its later ones, in the notation of docs/formats.md."""

    first: str
    steady: str
    seconds: float


class ExportedMeasurement(Struct, frozen=True, kw_only=True):
    """One measured call, with the card and the libraries that it was measured under."""

    gpu: Line
    torch: Line
    cuda: Line
    cudnn: Line
    call: Line
    first: Line
    steady: Line
    seconds: Annotated[float, Meta(ge=0, lt=1e9)]


class CacheExport(Document, frozen=True, kw_only=True):
    """What `memplan cache export` writes."""

    KIND = "cache export"
    TELLTALE = "measurements"
    MAX_BYTES = 256 << 20

    profiles: list[GpuProfile]
    measurements: list[ExportedMeasurement]
