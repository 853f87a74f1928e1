"""What `parallel` is asked for, checked before any work starts."""

from __future__ import annotations

import dataclasses

from memplan._model_config import parse_count
from memplan._settings import Settings
from memplan._sizes import parse_size
from memplan._world import World
from memplan.errors import BadInput

# What a ring gets of NVLink, in bytes a second: four fifths of the published rate in one direction.
_NVLINK = {"h100": 360e9, "h200": 360e9, "b200": 720e9, "a100": 240e9, "v100": 120e9}
_NETWORK = 50e9


def _rate(text: str | int) -> float:
    return parse_size(str(text).strip().lower().removesuffix("/s"), 0)


@dataclasses.dataclass(frozen=True)
class Request:
    settings: Settings
    world: World
    batch: int
    degrees: dict[str, int]  # those that the user fixed
    node_rate: float
    network_rate: float
    mixed_precision: str | None
    is_portable: bool = False  # to Accelerate or DeepSpeed

    @staticmethod
    def parse(
        settings: Settings,
        world: World,
        batch: str | int,
        degrees: dict[str, int | None],
        links: tuple[str | int | None, str | int | None],
        mixed_precision: str | None,
    ) -> Request:
        if mixed_precision == "float16":
            raise BadInput("a layout has no GradScaler, so it cannot use fp16 mixed precision: use bf16")
        gpu = settings.gpu
        nvlink = None if "pcie" in gpu.name else _NVLINK.get(gpu.name.partition("-")[0])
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
        return "expandable_segments:True" if self.settings.allocator is None else self.settings.allocator

    def cluster(self) -> tuple[float, ...]:
        return self.world.node_size, self.node_rate, self.network_rate, self.settings.gpu.to_host_gb_per_second * 1e9

    def limit(self, communicators: int) -> int:
        """What a rank may surely reserve."""
        gpu, nccl = self.settings.gpu, self.world.nccl_bytes + self.world.nccl_margin
        free = gpu.total_memory - gpu.context - gpu.context_margin - communicators * nccl
        return max(0, min(free, self.settings.budget or free))

    def assumptions(self) -> list[str]:
        return [
            *self.settings.assumptions,
            f"Step times are modelled, not measured: nodes of {self.world.node_size} GPUs, each with "
            f"{self.node_rate / 1e9:g} GB/s within its node and {self.network_rate / 1e9:g} GB/s to the network.",
            self.world.nccl_assumption(),
        ]
