"""What memplan knows of one kind of GPU."""

from __future__ import annotations

import dataclasses
from typing import Any

from memplan.errors import BadInput

_LONGEST_NAME = 200
_LARGEST = {"major": 99, "minor": 9, "multiprocessors": 1 << 14, "threads_per_multiprocessor": 1 << 14}
_MAY_BE_ZERO = ("minor", "context", "context_margin")


@dataclasses.dataclass(frozen=True)
class GpuProfile:
    """The fields are those of ops/gpu_profile.h."""

    name: str
    device_name: str
    major: int
    minor: int
    multiprocessors: int
    threads_per_multiprocessor: int
    total_memory: int
    context: int
    context_margin: int
    half_tflops: float
    memory_gb_per_second: float
    to_device_gb_per_second: float
    to_host_gb_per_second: float
    both_ways_gb_per_second: float
    host_giga_updates_per_second: float
    measured: bool
    host_microseconds_per_op: float

    @staticmethod
    def from_json(fields: object) -> GpuProfile:
        if not isinstance(fields, dict):
            raise BadInput("a GPU profile must be an object")
        profile = GpuProfile(*(_checked(field, fields.get(field.name)) for field in dataclasses.fields(GpuProfile)))
        if profile.context + profile.context_margin >= profile.total_memory:
            raise BadInput("a GPU profile's context must be smaller than its memory")
        return profile


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    if field.type == "str":
        valid = isinstance(value, str) and value.isprintable() and 0 < len(value) <= _LONGEST_NAME
    elif field.type == "bool":
        valid = isinstance(value, bool)
    else:
        is_number = type(value) is int or (type(value) is float and field.type == "float")
        valid = is_number and 0 <= value <= _LARGEST.get(field.name, 1 << 50) and (value or field.name in _MAY_BE_ZERO)
    if not valid:
        raise BadInput(f"a GPU profile's '{field.name}' is missing or out of range")
    return value
