"""The file of layouts, and what their search learns of a model. docs/formats.md describes the file's fields."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from memplan._formats.codec import Document
from memplan._formats.common import Count, Seconds, Size, Verdict, Whole
from memplan._formats.survey import SectionRun

HalfDtype = Literal["bfloat16", "float16"]
Factor = Annotated[float, Meta(ge=1, le=1 << 17)]
Zero = Literal[0, 1, 2, 3]
Output = Literal["whole", "split", "chunked"]
# The styles of tensor parallelism, as transformers names them.
Style = Literal["colwise", "colwise_gather_output", "rowwise", "rowwise_split_input", "replicated_with_grad_allreduce"]
COLUMNS = ("colwise", "colwise_gather_output")
ROWS = ("rowwise", "rowwise_split_input")
SUMMED = "replicated_with_grad_allreduce"
# The ops in which a layer communicates, as its keys name them.
Boundary = Literal["gather", "reduce", "dispatch", "combine"]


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
        """The ranks that have different tokens, over which gradients are averaged."""
        return self.dp * self.shard

    def expert_shard(self, ep: int) -> int:
        """The ranks that shard each expert under FSDP. It is 1 where `ep` takes all those that shard the rest."""
        sharing = self.shard * self.tp if self.shard > 1 else 1
        return sharing // math.gcd(sharing, ep)


class LayerPlan(Struct, frozen=True):
    """What some of a stage's layers recompute and offload, by the keys of a plan's sections."""

    layers: tuple[Whole, ...]  # their positions in the stage
    recompute: tuple[str, ...]
    offload: tuple[str, ...]


class StageData(Struct, frozen=True, kw_only=True):
    """One pipeline stage: how many layers it has, and how many of those give up what they save."""

    layers: Whole
    recomputed: Whole
    offloaded: Whole
    lightened: Whole
    peak_reserved: Size
    host_bytes: Size
    chunks: list[Count] = []  # in an interleaved pipeline, how its layers divide into runs of neighbours
    plans: list[LayerPlan] = []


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
    cp: Count = 1  # context parallelism: so many of the data-parallel ranks share each row
    ep: Count = 1  # expert parallelism: so many of a stage's ranks share each layer's experts
    sp: bool = False  # sequence parallelism: between split layers, the ranks of `tp` share each row
    zero: Zero = 3  # what is sharded during a step, as ZeRO's stages count it
    interleave: Count = 1  # the chunks of each stage
    imbalance: Factor = 1  # under `ep`, what the busiest rank is taken to get, over an even share of the tokens
    largest_imbalance: Factor | None = None  # at which it still fits

    @property
    def rows(self) -> int:
        """What one rank trains on in a step."""
        return self.micro_batch * self.micro_batches * self.accumulation

    @property
    def row_parts(self) -> int:
        """How many ranks share each row of the hidden state that passes from layer to layer."""
        return self.cp * (self.tp if self.sp else 1)

    def spans(self, stage: int) -> list[range]:
        """The positions of the layers in each chunk of a stage. The model passes through every stage for each chunk."""
        sizes = [(each.chunks or [each.layers])[chunk] for chunk in range(self.interleave) for each in self.stages]
        starts = [0, *itertools.accumulate(sizes)]
        return [range(starts[index], starts[index + 1]) for index in range(stage, len(sizes), self.pp)]

    def layers_of(self, stage: int) -> list[int]:
        return [position for span in self.spans(stage) for position in span]

    def fault(self, model: Anatomy) -> str | None:
        """What a file that was edited by hand has got wrong."""
        layers = sum(stage.layers for stage in self.stages)
        lacks_a_part = (max(self.pp, self.row_parts) > 1 and not model.hidden) or (
            self.output != "whole" and not model.head
        )
        if len(self.stages) != self.pp or layers != len(model.layers) or lacks_a_part:
            return "a layout's stages do not match its model"
        if any(position >= each.layers for each in self.stages for plan in each.plans for position in plan.layers):
            return "a stage's plan names a layer that the stage does not have"
        chunks = self.interleave if self.interleave > 1 else 0
        if any(len(each.chunks) != chunks or (chunks and sum(each.chunks) != each.layers) for each in self.stages):
            return "a layout's chunks do not match its stages"
        if chunks and (self.pp == 1 or self.micro_batches % self.pp):
            return "an interleaved layout needs a pipeline, and a multiple of pp micro-batches"
        if self.data_parallel % self.cp or self.data_parallel * self.tp % self.ep:
            return "cp has to divide dp x shard, and ep has to divide dp x shard x tp"
        if self.ep > 1 and (not model.experts or (self.tp > 1 and not self.sp)):
            return "ep needs a model with experts and, under tp, sequence parallelism"
        return None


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

    def shape_on_a_rank(self, layout: LayoutData) -> list[int]:
        """For one micro-batch."""
        lengths = [length // layout.row_parts for length in self.shape[1:2]]
        return [layout.micro_batch, *lengths, *self.shape[2:]]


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
    experts: list[str] = []  # the modules that each hold all the experts of a layer

    def sequence_entries(self, layer: str | None = None) -> list[str]:
        """The children that take whole rows under sequence parallelism: of this layer, or else of all."""
        inside = f"{layer}." if layer else ""
        columns = [path for path, style in self.tensor_styles.items() if style in COLUMNS and path.startswith(inside)]
        return list(dict.fromkeys(self.child_holding(path) for path in columns))

    def child_holding(self, path: str) -> str:
        """The child of a layer that is, or holds, the module at `path`."""
        layer = next(each for each in self.layers if path.startswith(each + "."))
        return f"{layer}.{path.removeprefix(layer + '.').partition('.')[0]}"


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
            if fault := each.fault(self.model):
                raise ValueError(fault)


class Weights(Struct, frozen=True, kw_only=True):
    """The bytes of some parameters."""

    total: int
    trained: int


class HeadFacts(Struct, frozen=True, kw_only=True):
    weights: Weights
    outputs: int
    inputs: int


class AttentionFacts(Struct, frozen=True, kw_only=True):
    """The bytes of the operands of a layer's attention, for one row."""

    queries: int
    keys_and_values: int


class ExpertFacts(Struct, frozen=True, kw_only=True):
    count: int
    routed_bytes: int  # of one row's tokens, with a copy for each expert that is chosen


class Divisor(Struct, frozen=True):
    """A count that the tensor degree has to divide."""

    what: str
    count: int


class ModelFacts(Struct, frozen=True, kw_only=True):
    """What only the search needs to know of the model."""

    # Why each kind of parallelism cannot be used, if it cannot.
    pipeline_obstacle: str | None
    interleaving_obstacle: str | None
    context_obstacle: str | None
    sequence_obstacle: str | None
    attention: dict[str, AttentionFacts]  # by layer
    experts: dict[str, ExpertFacts]  # by the path of their module
    divisors: list[Divisor]
    hidden_bytes: int
    weights: dict[str, Weights]  # of each layer, and of each module that tensor or expert parallelism splits
    embedding: Weights
    rest: Weights  # all that is neither a layer nor an embedding
    tied: int  # the bytes that `embedding` and `rest` both count
    head: HeadFacts | None
    trained_elements: int
    trained_bytes: int
    has_integer_weights: bool  # as some quantised models do


class StepPair(Struct, frozen=True):
    """The numbers of two traced steps that differ only in their batch."""

    single: int
    double: int


class TorchtitanModel(Struct, frozen=True):
    name: str
    flavor: str


class ParallelSurvey(Struct, frozen=True, kw_only=True):
    """What one trace of the unsplit model shows. The chunked steps are missing if the model does not allow that."""

    anatomy: Anatomy
    facts: ModelFacts
    state_bytes: int  # the optimizer's
    rows: int  # in the first step of each pair
    plain: StepPair
    chunked: StepPair | None  # with the loss chunked
    runs: tuple[list[SectionRun], list[SectionRun]]  # of each layer, in a forward pass of each size
    can_lighten: bool
    hides_writes: bool  # a kernel outside ATen writes to a tensor, which a tape would not see
    torchtitan_model: TorchtitanModel | None  # its own version of the model
