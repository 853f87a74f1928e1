"""What the search over layouts is given. planner/parallel/ declares the same fields, and describes them."""

from __future__ import annotations

from msgspec import Struct

from memplan._formats.layouts import Degrees, Output
from memplan._formats.survey import SectionRun


class AllDegrees(Degrees, frozen=True, kw_only=True):
    """With the two that are taken out of the others."""

    cp: int = 1
    ep: int = 1


class Split(Struct, frozen=True, kw_only=True):
    """What decides the activations that a rank has of a layer."""

    tp: int = 1
    sp: bool = False
    cp: int = 1
    imbalance: float | None = None  # None with no expert parallelism

    def outside(self, rows: float) -> float:
        """The rows that a rank has outside the split modules."""
        return rows / self.tp if self.sp else rows


class Part(Struct, frozen=True, kw_only=True):
    """A layer, the embedding or the head, on one rank and for one micro-batch."""

    weights: float
    gradients: float
    saved: float = 0
    temporary: float = 0
    with_gradients: float = 0
    forward_seconds: float = 0
    backward_seconds: float = 0
    forward_reductions: float = 0
    backward_reductions: float = 0
    expert_weights: float = 0
    expert_gradients: float = 0
    routed: float = 0
    keys_and_values: float = 0
    kind: int = 0
    host_seconds: float = 0  # to launch the kernels of one pass


class Relief(Struct, frozen=True, kw_only=True):
    """What a measure does for one layer and one micro-batch."""

    saving: float = 0
    host: float = 0
    in_transit: float = 0
    seconds: float = 0
    deferred: float = 0


class LayerOption(Struct, frozen=True, kw_only=True):
    """One of torch's checkpoints, or else the keys of a plan."""

    relief: Relief
    is_checkpoint: bool = False
    is_whole: bool = False
    recompute: tuple[str, ...] = ()
    offload: tuple[str, ...] = ()


class PricedGraph(Struct, frozen=True, kw_only=True):
    """A layer's graph on one rank, for one micro-batch."""

    run: SectionRun
    bytes: list[int]
    seconds: list[float]
    cover_seconds: float
    forward_idle: float
    backward_idle: float


class Variant(Struct, frozen=True, kw_only=True):
    """The model under one way to split its layers, one size of micro-batch and one way to compute the output layer."""

    rows: int
    output: Output
    hidden: float
    reduced: float
    embedding: Part
    layers: list[Part]
    head: Part
    tied: float
    options: list[list[LayerOption]]  # for each kind of layer

    def first_of(self, kind: int) -> Part:
        return next(layer for layer in self.layers if layer.kind == kind)


class OptimizerCost(Struct, frozen=True, kw_only=True):
    """For each byte of gradient."""

    state: float
    temporary: float
    seconds: float
    host_seconds: float


class Cluster(Struct, frozen=True, kw_only=True):
    """Rates are bytes a second, for each GPU."""

    node_size: int
    node_rate: float
    network_rate: float
    host_rate: float


class Workload(Struct, frozen=True, kw_only=True):
    variants: list[Variant]
    optimizer: OptimizerCost
    cluster: Cluster
    batch: int
    is_portable: bool
    zero_stages: tuple[int, ...] = (3,)
    interleaves: tuple[int, ...] = (1,)
