"""The GPUs that a distributed run has, and what NCCL takes of each."""

from __future__ import annotations

import dataclasses

from memplan._base.errors import BadInput
from memplan._base.sizes import format_size, parse_size
from memplan._formats.trace_properties import properties_of, update_properties
from memplan._native import _core

NODE_SIZE = 8
_MOST_RANKS = 1 << 17
_LARGEST_NODE = 72
_NCCL_BYTES = 512 << 20


@dataclasses.dataclass(frozen=True)
class World:
    size: int
    node_size: int
    nccl_bytes: int  # for each communicator, outside PyTorch's allocator
    nccl_margin: int  # how far that may be off, either way

    @staticmethod
    def parse(size: int, node_size: int, nccl_memory: str | int | None, total_memory: int) -> World:
        for what, value, most in (
            ("the number of GPUs", size, _MOST_RANKS),
            ("a node's size", node_size, _LARGEST_NODE),
        ):
            if type(value) is not int or not 0 < value <= most:
                raise BadInput(f"{what} is {value!r}: give a whole number from 1 to {most}")
        if nccl_memory is None:
            return World(size, node_size, _NCCL_BYTES, _NCCL_BYTES)
        return World(size, node_size, 0 if str(nccl_memory) == "0" else parse_size(nccl_memory, total_memory), 0)

    def nccl_assumption(self) -> str:
        how = ", an unmeasured figure that may be off by as much" if self.nccl_margin else ""
        return (
            f"NCCL is taken to hold {format_size(self.nccl_bytes)} for each communicator, outside the allocator{how}; "
            "--nccl-memory sets it."
        )


def assume_nccl(trace: _core.Trace, world: World) -> None:
    """Writes NCCL's memory into the trace, so that a replay of the saved trace counts it too."""
    if count := properties_of(trace).communicators:
        update_properties(trace, nccl=count * world.nccl_bytes, nccl_margin=count * world.nccl_margin)
        trace.assumptions = [*trace.assumptions, f"{world.nccl_assumption()} This rank has {count}."]
