# The TypedDicts here exist only for type checkers: they describe the dicts that the bindings return.
from collections.abc import Callable
from typing import Any, Literal, TypedDict, type_check_only

BUILT_FOR_TORCH: str

@type_check_only
class SiteFields(TypedDict):
    phase: str
    op: str
    module: str
    line: str
    library_line: str

class Trace:
    gpu: str
    properties: dict[str, str]
    assumptions: list[str]
    op_counts: dict[str, int]
    @staticmethod
    def decode(data: bytes) -> Trace: ...
    def encode(self) -> bytes: ...
    def with_last_step_repeated(self, times: int) -> Trace: ...
    def site(self, site: int) -> SiteFields: ...
    def device_events(self) -> list[tuple[int, int, int, int, int]]: ...

class Allocator:
    def __init__(self, settings: str, torch: tuple[int, int], segments: list[tuple[int, int]]) -> None: ...
    def allocate(self, size: int, stream: int, pool: tuple[int, bool, bool] = ...) -> int | None: ...
    def free(self, handle: int) -> None: ...
    def record_stream(self, handle: int, stream: int) -> None: ...
    def synchronize(self) -> None: ...
    def empty_cache(self) -> None: ...
    def release_pool(self, number: int) -> None: ...
    def set_cap(self, cap: int) -> None: ...
    def address(self, handle: int) -> int: ...
    def current(self) -> tuple[int, int]: ...

# Predictions.

class Scenario:
    def __init__(self, allocator: str, total: int, context: int, margin: int, budget: int | None) -> None: ...

@type_check_only
class Moment(TypedDict):
    event: int
    step: int
    site: int

@type_check_only
class Peaks(TypedDict):
    allocated: int
    reserved: int
    requested: int
    retries: int

@type_check_only
class Replayed(Peaks):
    failed_at: int | None

@type_check_only
class FailedRequest(TypedDict):
    event: int
    step: int
    site: int
    limit: int
    requested: int
    tried_to_allocate: int
    allocated: int
    reserved: int

@type_check_only
class LiveBlock(TypedDict):
    bytes: int
    category: str
    shape: str
    name: str
    site: int

@type_check_only
class Prediction(TypedDict):
    verdict: Literal["fits", "too_close", "does_not_fit"]
    limit: int
    peaks: Peaks
    whole_run: Peaks
    failure: FailedRequest | None
    workspaces_declined: int
    peak_pinned: int
    peak: Moment
    categories: dict[str, int]
    largest: list[LiveBlock]
    needed: int | None
    steps: int

@type_check_only
class Growth(TypedDict):
    bytes_per_step: int
    site: int
    in_evaluation: bool
    leaked: int
    fails_by_step: int

@type_check_only
class WhatIf(TypedDict):
    allocator: str
    current: bool
    peak_reserved: int
    needed: int
    survives: bool
    advised: bool

def check_allocator(settings: str) -> None: ...
def predict(trace: Trace, scenario: Scenario) -> Prediction: ...
def replay(trace: Trace, scenario: Scenario) -> Replayed: ...
def find_growth(trace: Trace, scenario: Scenario, end: int | None) -> Growth | None: ...
def what_ifs(trace: Trace, scenario: Scenario) -> list[WhatIf]: ...
def lower_bound(trace: Trace) -> int: ...
def moment(trace: Trace, event: int) -> Moment: ...

# Where blocks lie.

class Placement:
    inherited_allocations: int
    has_segments: bool

@type_check_only
class PlacedBlock(TypedDict):
    address: int
    size: int  # rounded
    bytes: int  # as requested
    site: int

@type_check_only
class Segment(TypedDict):
    address: int
    bytes: int
    stream: int
    pool: int
    small: bool
    expandable: bool
    blocks: list[PlacedBlock]

@type_check_only
class LineTotal(TypedDict):
    bytes: int
    blocks: int
    site: int

@type_check_only
class Diagnosis(TypedDict):
    reserved: int
    allocated: int
    largest_hole: int
    lines: list[LineTotal]
    held_open: list[Segment]

@type_check_only
class Crisis(TypedDict):
    event: int
    failed: bool
    requested: int
    reserved: int
    peak_reserved: int
    peak_live: int

@type_check_only
class Chronicle(TypedDict):
    events: int
    blocks: bytes  # rows of doubles: begin, end, size, category, site, shape and name
    ops: bytes  # rows of doubles: event, site and nanoseconds
    reserved: list[tuple[int, int]]
    steps: list[int]
    sites: list[tuple[str, int, int, int, int]]
    texts: list[str]
    categories: list[str]

def recorded_placement(trace: Trace) -> Placement | None: ...
def recorded_crisis(trace: Trace) -> Crisis: ...
def place(trace: Trace, scenario: Scenario) -> tuple[Placement, int | None]: ...
def diagnose(trace: Trace, placement: Placement, event: int) -> Diagnosis: ...
def history_until(trace: Trace, placement: Placement, end: int) -> list[tuple[str, int, int, int, int, int]]: ...
def segments_at(trace: Trace, placement: Placement, event: int) -> list[Segment]: ...
def chronicle(trace: Trace, scenario: Scenario) -> Chronicle: ...
def read_snapshot(
    entries: list[Any], segments: list[Any], settings: str, describe_file: Callable[[bytes], tuple[str, str]]
) -> Trace: ...

# GPUs and ops. An argument that is typed `object` is read by its attributes: see python/bindings/records.h.

def known_gpus() -> list[object]: ...
def find_gpu(name: str, among: list[Any]) -> int: ...
def check_call(text: str) -> None: ...
def check_footprint(text: str) -> None: ...

# The planner for one GPU.

@type_check_only
class SectionChoice(TypedDict):
    module: str
    recompute: set[str]
    offload: set[str]
    recomputed_bytes: int
    offloaded_bytes: int
    recompute_seconds: float
    stall_seconds: float

@type_check_only
class ChunkChoice(TypedDict):
    parameters: list[str]
    weights_on_host: bool
    gradients_on_host: bool
    state_on_host: bool
    update: Literal["gpu", "cpu", "cpu_overlapped"]
    weight_bytes: int
    gradient_bytes: int
    state_bytes: int

@type_check_only
class Solution(TypedDict):
    sections: list[SectionChoice]
    chunks: list[ChunkChoice]
    chunk_bytes: int
    in_backward: bool
    slots: int
    prefetch: int
    fused: bool
    peak: int
    host_bytes: int
    seconds: float
    waits_for_host: bool
    may_wait_for_host: bool
    seconds_with_state_alone: float

class Planner:
    leaves_gradients_alone: bool
    def __init__(self, trace: Trace, survey: object, gpu: object, exact: bool) -> None: ...
    def fastest(self, budget: int, host_budget: int, effort: int = ...) -> Solution | None: ...
    def leanest(self, host_budget: int) -> Solution: ...
    def untouched(self) -> Solution: ...

def seconds_with(
    trace: Trace, survey: object, gpu: object, sections: dict[str, tuple[set[str], set[str]]]
) -> float: ...
def step_seconds(trace: Trace, gpu: object) -> list[float]: ...

# Estimates, and the planner for many GPUs.

@type_check_only
class Estimate(TypedDict):
    parameter_bytes: int
    saved_bytes: int
    temporary_bytes: int
    workspace_bytes: int
    flops: int
    kernels: int
    seconds: float
    forward_seconds: float

@type_check_only
class Estimates(TypedDict):
    modules: dict[str, Estimate]
    update: Estimate
    parameter_order: list[tuple[str, int]]

@type_check_only
class StageChoice(TypedDict):
    options: list[int | None]
    peak_reserved: int
    host_bytes: int

@type_check_only
class LayoutChoice(TypedDict):
    variant: int
    micro_batches: int
    accumulation: int
    offload_state: bool
    zero: Literal[1, 2, 3]
    interleave: int
    chunks: list[int]
    stages: list[StageChoice]
    seconds_per_step: float

class Workload:
    def __init__(self, workload: object) -> None: ...
    def best_layout(self, degrees: object, limit: int, seconds_to_beat: float) -> LayoutChoice | None: ...
    def peaks(self, layout: object, reliefs: object) -> list[float]: ...

def estimate(trace: Trace, step: int | None) -> Estimates: ...
def estimate_ops(trace: Trace, step: int | None) -> list[tuple[int, Estimate]]: ...
def part_peaks(trace: Trace, step: int, modules: list[str]) -> list[tuple[int, int]]: ...
def section_prices(trace: Trace, runs: object) -> list[tuple[list[int], list[float], list[str]]]: ...
def layer_choices(
    graph: object, gpu: object, keys: tuple[set[str], set[str]] | None
) -> list[tuple[set[str], set[str], dict[str, float]]]: ...
def all_reduce_seconds(cluster: object, ranks: int, size: float) -> float: ...
def uses_fsdp(degrees: object, offloads_state: bool) -> bool: ...
def summarise(namespaces: list[dict[Any, Any]]) -> tuple[int, list[Any]]: ...
def modules_of(root: object) -> list[Any]: ...
def list_parameters(root: object, with_names: bool) -> tuple[list[Any], set[type]]: ...
def list_named_modules(root: object) -> tuple[list[Any], set[type]]: ...
