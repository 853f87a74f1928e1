"""What `parallel` is asked for, checked before any work starts."""

from __future__ import annotations

import dataclasses

from memplan._base.allocator_settings import EXPANDABLE
from memplan._base.errors import BadInput
from memplan._base.sizes import parse_count, parse_size
from memplan._formats.job import Dtype, Settings
from memplan._formats.layouts import HalfDtype
from memplan._parallel.workload import Cluster
from memplan._tracing.world import World

# What a ring collective reaches over NVLink, in bytes a second: four fifths of the published one-way rate.
_NVLINK = {
    **dict.fromkeys(("b200", "gb200", "b300"), 720e9),
    **dict.fromkeys(("h100", "h200", "h20", "gh200"), 360e9),
    **dict.fromkeys(("h800", "a800"), 160e9),
    "a100": 240e9,
    "v100": 120e9,
}
_NETWORK = 50e9


def _rate(text: str | int) -> float:
    return parse_size(str(text).strip().lower().removesuffix("/s"), 0)


@dataclasses.dataclass(frozen=True)
class Request:
    settings: Settings
    world: World
    batch: int
    fixed_degrees: dict[str, int]  # by name; the search chooses the others
    node_rate: float
    network_rate: float
    mixed_precision: HalfDtype | None
    is_portable: bool = False  # only layouts that Accelerate or DeepSpeed can express

    @staticmethod
    def parse(
        settings: Settings,
        world: World,
        batch: str | int,
        degrees: dict[str, int | None],
        links: tuple[str | int | None, str | int | None],
        mixed_precision: Dtype | None,
    ) -> Request:
        if mixed_precision == "float16":
            raise BadInput("a layout has no GradScaler, so it cannot use fp16 mixed precision: use bf16")
        gpu = settings.gpu
        nvlink = _NVLINK.get(gpu.name.partition("-")[0])
        return Request(
            settings,
            world,
            parse_count(batch, "the batch"),
            {name: parse_count(value, name) for name, value in degrees.items() if value is not None},
            (nvlink or gpu.to_device_gb_per_second * 1e9) if links[0] is None else _rate(links[0]),
            _NETWORK if links[1] is None else _rate(links[1]),
            None if mixed_precision == "float32" else mixed_precision,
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

    def limit(self, communicators: int) -> int:
        """What a rank with so many communicators can reserve, even if the context and NCCL take their most."""
        gpu, nccl = self.settings.gpu, self.world.nccl_bytes + self.world.nccl_margin
        free = gpu.surely_free - communicators * nccl
        return max(0, min(free, self.settings.budget or free))

    def assumptions(self) -> list[str]:
        return [
            *self.settings.assumptions,
            f"Step times are modelled, not measured: nodes of {self.world.node_size} GPUs, each with "
            f"{self.node_rate / 1e9:g} GB/s within its node and {self.network_rate / 1e9:g} GB/s to the network.",
            self.world.nccl_assumption(),
        ]
