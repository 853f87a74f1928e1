"""The file of layouts, and what their search learns of a model. docs/formats.md describes the file's fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from memplan._formats.codec import Document
from memplan._formats.common import Count, Seconds, Size, Verdict, Whole

HalfDtype = Literal["bfloat16", "float16"]
Output = Literal["whole", "split", "chunked"]
# The styles of tensor parallelism, as transformers names them.
Style = Literal["colwise", "colwise_gather_output", "rowwise", "rowwise_split_input", "replicated_with_grad_allreduce"]
COLUMNS = ("colwise", "colwise_gather_output")
ROWS = ("rowwise", "rowwise_split_input")
SUMMED = "replicated_with_grad_allreduce"


class Degrees(Struct, frozen=True, kw_only=True):
    """How many ways the work is split in each kind of parallelism. Ranks count through tp, shard, dp and then pp."""

    dp: Count  # replicas
    shard: Count  # ranks that share one replica's weights, under FSDP
    tp: Count  # tensor parallelism
    pp: Count  # pipeline stages

    @staticmethod
    def of(named: Mapping[str, int]) -> Degrees:
        """With 1 for each degree that is not named."""
        return Degrees(**{name: named.get(name, 1) for name in Degrees.__struct_fields__})

    @property
    def by_name(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in Degrees.__struct_fields__}

    @property
    def degrees(self) -> Degrees:
        """The degrees alone, of a value that has other fields too."""
        return Degrees(**self.by_name)

    @property
    def gpus(self) -> int:
        return self.data_parallel * self.tp * self.pp

    @property
    def data_parallel(self) -> int:
        """How many parts the batch is divided into."""
        return self.dp * self.shard


class StageData(Struct, frozen=True, kw_only=True):
    """One pipeline stage: how many layers it has, and how many of those give up what they save."""

    layers: Whole
    recomputed: Whole
    offloaded: Whole
    lightened: Whole
    peak_reserved: Size
    host_bytes: Size


class LayoutData(Degrees, frozen=True, kw_only=True):
    """One way to spread a model over GPUs."""

    micro_batch: Count
    micro_batches: Count
    accumulation: Count
    offload_state: bool
    output: Output
    mixed_precision: HalfDtype | None
    allocator: str
    stages: list[StageData]
    peak_reserved: Size
    seconds_per_step: Seconds
    confirmed: bool

    @property
    def rows(self) -> int:
        """What one rank trains on in a step."""
        return self.micro_batch * self.micro_batches * self.accumulation


class Rejection(Degrees, frozen=True, kw_only=True):
    """Degrees under which no layout works."""

    reason: str


class RejectedLayout(LayoutData, frozen=True, kw_only=True):
    """A whole layout that does not fit, as `parallel --deepspeed` lists it. A reader may take it as a Rejection."""

    reason: str


class HiddenState(Struct, frozen=True, kw_only=True):
    """What passes from layer to layer, for a batch of one row."""

    shape: list[Whole]
    dtype: Literal["float32", "float64", "bfloat16", "float16"]


class Anatomy(Struct, frozen=True, kw_only=True):
    """The parts of the model that applying a layout needs, by their paths."""

    signature: str
    layers: list[str]
    embeddings: list[str]
    last: list[str]  # the modules after the layers
    head: str | None
    tensor_styles: dict[str, Style] = field(name="tensor_plan")
    early: list[str]  # other parameters that only the first stage uses
    late: list[str]  # and only the last
    hidden: HiddenState | None
    layer_outputs: Annotated[int, Meta(ge=0, lt=100)]  # the length of a layer's result, if that is a tuple


class LayoutsData(Document, frozen=True, kw_only=True):
    """What `memplan parallel` writes."""

    KIND = "layouts file"
    TELLTALE = "layouts"

    gpu: str
    gpus: Count
    batch: Count
    verdict: Verdict = "fits"
    out_of_memory: bool = False
    layouts: list[LayoutData]
    rejected: list[Rejection]
    nearest: LayoutData | None
    model: Anatomy
    assumptions: list[str]

    def __post_init__(self) -> None:
        for each in self.layouts:
            lacks_a_part = (each.pp > 1 and not self.model.hidden) or (each.output != "whole" and not self.model.head)
            layers = sum(stage.layers for stage in each.stages)
            if len(each.stages) != each.pp or layers != len(self.model.layers) or lacks_a_part:
                raise ValueError("a layout's stages do not match its model")


class Weights(Struct, frozen=True, kw_only=True):
    """The bytes of some parameters."""

    total: int
    trained: int


class HeadFacts(Struct, frozen=True, kw_only=True):
    weights: Weights
    outputs: int
    inputs: int


class Divisor(Struct, frozen=True):
    """A count that the tensor degree has to divide."""

    what: str
    count: int


class ModelFacts(Struct, frozen=True, kw_only=True):
    """What only the search needs to know of the model."""

    pipeline_obstacle: str | None
    divisors: list[Divisor]
    hidden_bytes: int
    weights: dict[str, Weights]  # of each layer, and of each module that tensor parallelism splits
    embedding: Weights
    rest: Weights  # all that is neither a layer nor an embedding
    tied: int  # the bytes that `embedding` and `rest` both count
    head: HeadFacts | None
    trained_elements: int
    trained_bytes: int
    has_integer_weights: bool  # as some quantised models do


class StepPair(Struct, frozen=True):
    """The numbers of two traced steps that differ only in their batch."""

    one_row: int
    two_rows: int


class ParallelSurvey(Struct, frozen=True, kw_only=True):
    """What one trace of the unsplit model shows. A pair of steps is missing if the model does not allow its measure."""

    anatomy: Anatomy
    facts: ModelFacts
    state_bytes: int  # the optimizer's
    plain: StepPair
    chunked: StepPair | None  # with the loss chunked
    light: StepPair | None  # with each layer's cheap ops recomputed
