"""What the search over layouts is given. planner/parallel/ declares the same fields, and describes them."""

from __future__ import annotations

from msgspec import Struct

from memplan._formats.layouts import Output


class Part(Struct, frozen=True, kw_only=True):
    """A layer, the embedding or the head, on one rank and for one micro-batch."""

    weights: float
    gradients: float
    saved: float = 0
    temporary: float = 0
    forward_seconds: float = 0
    backward_seconds: float = 0
    forward_reductions: float = 0
    backward_reductions: float = 0
    light_saving: float = 0
    light_seconds: float = 0


class Variant(Struct, frozen=True, kw_only=True):
    """The model under one tensor degree, one size of micro-batch and one way to compute the output layer."""

    tp: int
    rows: int
    output: Output
    hidden: float
    embedding: Part
    layers: list[Part]
    head: Part
    tied: float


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
