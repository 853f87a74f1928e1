"""What `parallel` is asked for, checked before any work starts."""

from __future__ import annotations

import dataclasses
from typing import Literal

from memplan._base.allocator_settings import ARENA, EXPANDABLE
from memplan._base.errors import BadInput
from memplan._base.sizes import parse_count, parse_size
from memplan._formats.job import Dtype, Settings
from memplan._formats.layouts import Degrees, HalfDtype
from memplan._formats.trace_properties import Communicator
from memplan._gpus.links import nvlink_rate
from memplan._parallel.workload import Cluster
from memplan._tracing.world import World

_NETWORK = 50e9
IMBALANCE = 1.25
Tool = Literal["Accelerate", "DeepSpeed", "torchtitan"]


def _rate(text: str | int) -> float:
    return parse_size(str(text).strip().lower().removesuffix("/s"), 0)


@dataclasses.dataclass(frozen=True)
class Choices:
    """What the user has fixed. The search chooses each that is None."""

    dp: int | None = None
    shard: int | None = None
    tp: int | None = None
    pp: int | None = None
    cp: int | None = None
    ep: int | None = None
    sp: bool | None = None
    zero: int | None = None
    interleave: int | None = None

    def checked(self) -> Choices:
        counts = {name: value for name, value in vars(self).items() if value is not None and name != "sp"}
        parsed = Choices(sp=self.sp, **{name: parse_count(value, name) for name, value in counts.items()})
        if parsed.zero not in (None, 1, 2, 3):
            raise BadInput(f"zero is {self.zero}: give 1, 2 or 3. For no sharding, ask for shard 1")
        return parsed

    @property
    def degrees(self) -> dict[str, int]:
        """Those of the four whose product is the number of GPUs."""
        return {name: value for name in Degrees.__struct_fields__ if (value := getattr(self, name))}


@dataclasses.dataclass(frozen=True)
class Request:
    settings: Settings
    world: World
    batch: int
    fixed: Choices
    node_rate: float
    network_rate: float
    mixed_precision: HalfDtype | None
    imbalance: float
    tools: frozenset[Tool] = frozenset()  # whose settings have to be able to express the layouts

    @staticmethod
    def parse(
        settings: Settings,
        world: World,
        batch: str | int,
        fixed: Choices,
        links: tuple[str | int | None, str | int | None],
        mixed_precision: Dtype | None,
        imbalance: float = IMBALANCE,
    ) -> Request:
        if not isinstance(imbalance, int | float) or not 1 <= imbalance <= 1 << 17:
            raise BadInput(f"the imbalance is {imbalance!r}: give a factor of 1 or more")
        if settings.allocator == ARENA:
            raise BadInput("a layout cannot use memplan's arena: give one of PyTorch's allocator settings")
        gpu = settings.gpu
        return Request(
            settings,
            world,
            parse_count(batch, "the batch"),
            fixed.checked(),
            (nvlink_rate(gpu) or gpu.to_device_gb_per_second * 1e9) if links[0] is None else _rate(links[0]),
            _NETWORK if links[1] is None else _rate(links[1]),
            None if mixed_precision == "float32" else mixed_precision,
            imbalance,
        )

    @property
    def allocator(self) -> str:
        return EXPANDABLE if self.settings.allocator is None else self.settings.allocator

    @property
    def cluster(self) -> Cluster:
        return Cluster(
            node_size=self.world.node_size,
            node_rate=self.node_rate,
            network_rate=self.network_rate,
            host_rate=self.settings.gpu.to_host_gb_per_second * 1e9,
        )

    def imbalance_under(self, ep: int) -> float:
        """At worst, one rank gets every token."""
        return ep if self.settings.routing == "worst" else min(ep, self.imbalance)

    def limit(self, communicators: list[Communicator]) -> int:
        """What a rank with these communicators can reserve, even if the context and NCCL take their most."""
        free = self.settings.gpu.surely_free - sum(self.world.nccl_memory(communicators))
        return max(0, min(free, self.settings.budget or free))

    def assumptions(self) -> list[str]:
        return [
            *self.settings.assumptions,
            f"Step times are modelled, not measured: nodes of {self.world.node_size} GPUs, each with "
            f"{self.node_rate / 1e9:g} GB/s within its node and {self.network_rate / 1e9:g} GB/s to the network.",
            self.world.nccl_assumption(),
        ]
