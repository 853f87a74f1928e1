"""A GPU profile: what memplan knows of one kind of card."""

from __future__ import annotations

import dataclasses
from typing import Annotated

from msgspec import Meta

from memplan._formats.codec import convert
from memplan._formats.common import Line

_LARGEST = 1 << 50
Name = Annotated[Line, Meta(min_length=1, max_length=200)]
Units = Annotated[int, Meta(ge=1, le=1 << 14)]
Bytes = Annotated[int, Meta(ge=0, le=_LARGEST)]
Rate = Annotated[float, Meta(gt=0, le=_LARGEST)]


@dataclasses.dataclass(frozen=True)
class GpuProfile:
    """A card's memory and rates. ops/gpu_profile.h describes each field."""

    name: Name
    device_name: Name
    major: Annotated[int, Meta(ge=1, le=99)]
    minor: Annotated[int, Meta(ge=0, le=9)]
    multiprocessors: Units
    threads_per_multiprocessor: Units
    total_memory: Bytes
    context: Bytes
    context_margin: Bytes
    half_tflops: Rate
    memory_gb_per_second: Rate
    to_device_gb_per_second: Rate
    to_host_gb_per_second: Rate
    both_ways_gb_per_second: Rate
    host_giga_updates_per_second: Rate
    measured: bool
    host_microseconds_per_op: Rate

    def __post_init__(self) -> None:
        if self.surely_free <= 0:
            raise ValueError("a GPU profile's context must be smaller than its memory")

    @property
    def surely_free(self) -> int:
        """What a process can reserve even if its CUDA context is as large as it may be."""
        return self.total_memory - self.context - self.context_margin

    @staticmethod
    def from_json(fields: object) -> GpuProfile:
        return convert(fields, GpuProfile, "profile")
