"""Context, expert and sequence parallelism, ZeRO and interleaving, on real gloo ranks and in the search."""

import copy
import json
import random
from pathlib import Path

import memplan
import pytest
import sharded_training
import torch
import torch.distributed as dist
import torch.nn.functional as F
from memplan._api.step import tracer_for
from memplan._formats.job import ParallelSurveyProgram, UnsplitModel
from memplan._formats.trace_properties import properties_of
from memplan._parallel.groups import communicators_of
from memplan._parallel.search import Search
from memplan._parallel.workload import AllDegrees
from memplan._sharding.losses import Task, token_loss
from memplan._torch.distributed import ring_attention
from memplan._tracing.settings import parse_settings
from memplan._tracing.world import World
from planned import KEYS
from sharded_training import LENGTH, ROWS
from torch import nn
from torch.nn.attention import SDPBackend

PLAIN_PLAN = {"*.up": "colwise", "*.down": "rowwise"}
# The choices that differ from 1, for each kind of model. `measures` recomputes some layers and lightens another.
# `planned` has them recompute and offload op by op.
LAYOUTS = {
    "tied": [
        {"shard": 4, "cp": 4},
        {"pp": 2, "shard": 2, "cp": 2, "interleave": 2, "measures": True},
        {"shard": 2, "tp": 2, "cp": 2, "sp": True, "measures": True},
        {"pp": 2, "tp": 2, "sp": True, "interleave": 2},
        {"dp": 2, "shard": 2, "zero": 1},
        {"shard": 4, "zero": 2, "measures": True},
        {"shard": 4, "cp": 2, "planned": True},
        {"shard": 2, "tp": 2, "sp": True, "planned": True},
        {"pp": 2, "shard": 2, "interleave": 2, "planned": True},
    ],
    "experts": [
        {"shard": 4, "ep": 4},
        {"shard": 4, "ep": 2, "cp": 2, "measures": True},
        {"dp": 4, "ep": 2},
        {"shard": 2, "tp": 2, "sp": True, "ep": 4, "measures": True},
        {"tp": 2, "dp": 2, "sp": True},
        {"pp": 2, "shard": 2, "ep": 2, "interleave": 2},
        {"pp": 2, "dp": 2, "ep": 2},
        {"shard": 4, "ep": 2, "planned": True},
        {"shard": 2, "tp": 2, "sp": True, "ep": 2, "planned": True},
    ],
    "latent": [
        {"shard": 4, "ep": 4, "cp": 2},
        {"shard": 4, "ep": 2, "zero": 1, "measures": True},
        {"shard": 4, "ep": 4, "planned": True},
    ],
    "lora": [
        {"shard": 2, "tp": 2},
        {"dp": 2, "tp": 2, "sp": True, "measures": True},
        {"shard": 2, "tp": 2, "planned": True},
    ],
    "plain": [
        {"pp": 2, "tp": 2, "sp": True},
        {"shard": 2, "tp": 2, "sp": True, "planned": True},
        {"pp": 2, "shard": 2, "mixed_precision": "float16"},
        {"shard": 4, "mixed_precision": "float16"},
    ],
}


def search(kind, **choices):
    plan = PLAIN_PLAN if kind == "plain" else None
    asked = {"gpus": 4, "batch": ROWS, "seq": LENGTH, "gpu": "h100", "tensor_plan": plan} | choices
    return memplan.parallel(sharded_training.build(kind), **asked)


@pytest.fixture(scope="module")
def plain_fields():
    return search("plain", shard=4).to_dict()


def survey(model, plan):
    tokens = torch.ones(1, LENGTH, dtype=torch.long)
    tracer = tracer_for(model, None, Task(token_loss, (tokens, tokens)), parse_settings("h100", None, None, 2))
    program = ParallelSurveyProgram(UnsplitModel(optimizer="sgd", tensor_styles=plan), None)
    return tracer.trace(program).findings.parallel_survey


def plans_for(layers):
    """The last layer recomputes every op, the one before offloads every value, and the others do some of each."""
    others = "gather reduce dispatch combine ring_attention cat neg index _grouped_mm grouped_mm_fallback".split()  # noqa: SIM905
    ops, draw = KEYS + [f"{op}#{number}" for op in others for number in range(6)], random.Random(layers)
    values = [key + suffix for key in ops for suffix in ("", ".1", "<0", "<1")]
    mixed = [(draw.sample(ops, len(ops) * 3 // 4), draw.sample(values, len(values) // 2)) for _ in range(layers - 2)]
    choices = enumerate([*mixed, ([], values), (ops, [])])
    return [{"layers": [layer], "recompute": recompute, "offload": offload} for layer, (recompute, offload) in choices]


def composed(found, measures=False, planned=False, **choices):
    """A layout with these choices, in micro-batches of one row."""
    layout = found | {"dp": 1, "shard": 1, "tp": 1, "pp": 1, "zero": 3} | choices
    passes, layers = ROWS * layout["cp"] // layout["dp"] // layout["shard"], 4 // layout["pp"]
    stage = found["stages"][0] | {"layers": layers, "chunks": [1, 1] * (layout["interleave"] > 1)}
    stage |= {"recomputed": layers // 2, "offloaded": 1, "lightened": 1} if measures else {}
    stage |= {"plans": plans_for(layers) if planned else []}
    schedule = {"micro_batch": 1, "micro_batches": layout["pp"], "accumulation": passes // layout["pp"]}
    return layout | schedule | {"stages": [stage] * layout["pp"], "output": "chunked" if measures else "whole"}


@pytest.mark.libraries
def test_each_kind_of_layout_trains_as_one_process_does():
    arguments = []
    for kind, choices in LAYOUTS.items():
        fields = search(kind, shard=4, ep=1).to_dict()
        layouts = [composed(fields["layouts"][0], **each) for each in choices]
        Path(f"{kind}.json").write_text(json.dumps(fields | {"layouts": layouts}))
        arguments += [kind, f"{kind}.json"]
    in_full_precision = sum("mixed_precision" not in each for choices in LAYOUTS.values() for each in choices)
    assert sharded_training.launch(4, *arguments, SHARDED_CHECKPOINTS="1") == in_full_precision


@pytest.mark.gpu
@pytest.mark.libraries
def test_planned_layers_train_on_a_gpu_as_plain_ones_do():
    fields = search("tied", gpus=1).to_dict()
    layouts = [composed(fields["layouts"][0], planned=True, zero=0, offload_state=each) for each in (False, True)]
    Path("layouts.json").write_text(json.dumps(fields | {"layouts": layouts}))
    assert sharded_training.launch(1, "tied", "layouts.json") == 2


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("kind", "choices"),
    [
        ("tied", {"shard": 2, "tp": 2, "cp": 2, "sp": True}),
        ("experts", {"shard": 2, "pp": 2, "ep": 2, "interleave": 2}),
    ],
)
def test_a_choice_that_is_asked_for_is_traced_with_the_communicators_that_were_allowed_for(kind, choices, monkeypatch):
    traces, trace_stage = [], Search.trace_stage
    monkeypatch.setattr(Search, "trace_stage", lambda *args: traces.append(trace_stage(*args)) or traces[-1])
    (layout,) = search(kind, **choices)
    assert layout.confirmed
    assert all(getattr(layout, name) == value for name, value in choices.items())
    degrees = AllDegrees(**layout._data.by_name, cp=layout.cp, ep=layout.ep)
    world = World.parse(4, 8, None, parse_settings("h100", None, None, 2).gpu)
    allowed = world.nccl_memory(communicators_of(degrees, 8, has_tied_ends=False))[0]
    used = [world.nccl_memory(properties_of(each.trace).communicator_uses)[0] for each in traces]
    assert 0.6 * allowed < max(used) <= allowed


def meta_model(kind="llama", **sizes):
    import transformers

    sizes = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 2} | sizes
    config = transformers.AutoConfig.for_model(kind, vocab_size=4096, intermediate_size=2048, **sizes)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@pytest.mark.libraries
def test_one_long_row_is_shared_by_context_parallelism():
    found = memplan.parallel(meta_model(), gpus=4, batch=1, seq="128k", gpu="h100", tp=1, pp=1)
    assert [each.cp for each in found] == [4, 4, 4]
    traced, _, modelled = found
    assert not modelled.confirmed
    assert modelled.peak_reserved == pytest.approx(traced.peak_reserved, rel=0.1)


@pytest.mark.libraries
@pytest.mark.parametrize(
    "choices",
    [{"shard": 4}, {"tp": 4, "sp": False}, {"tp": 4, "sp": True}, {"shard": 4, "cp": 4}, {"shard": 4, "ep": 4}],
)
def test_what_a_stage_plans_saves_what_was_modelled(choices):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1024} if "ep" in choices else {}
    model = meta_model("qwen3_moe" if experts else "llama", num_hidden_layers=8, **experts)
    rows = 4 // choices.get("tp", choices.get("cp", 1))
    asked = {"gpus": 4, "batch": rows, "seq": "32k", "gpu": "h100", "shard": 1, "tp": 1, "pp": 1, "cp": 1} | choices
    (roomy,) = memplan.parallel(model, **asked)
    budget = int(0.65 * roomy.peak_reserved)
    (tight,) = memplan.parallel(model, budget=budget, **asked)
    assert tight.confirmed
    assert tight.stages[0]["plans"]
    assert not tight.stages[0]["recomputed"]
    assert 0.85 * budget < tight.peak_reserved <= budget


@pytest.mark.libraries
def test_a_layout_stops_fitting_at_the_imbalance_that_it_states():
    model = meta_model("qwen3_moe", num_experts=16, num_experts_per_tok=4, moe_intermediate_size=1024)
    asked = {"gpus": 8, "batch": 8, "seq": "16k", "gpu": "h100", "shard": 8, "ep": 8, "budget": "6GiB"}
    (layout,) = memplan.parallel(model, **asked)
    assert layout.imbalance == 1.25 < layout.largest_imbalance < 8
    (below,) = memplan.parallel(model, imbalance=layout.largest_imbalance * 0.9, **asked)
    (above,) = memplan.parallel(model, imbalance=layout.largest_imbalance * 1.15, **asked)
    assert layout.peak_reserved < below.peak_reserved
    measures = [(each.zero, each.output, each.stages[0]["plans"]) for each in (layout, below, above)]
    assert measures[0] == measures[1] != measures[2]


class Mixer(sharded_training.Block):
    """Attention, with one more op that the test chooses."""

    def __init__(self, extra):
        super().__init__()
        self.extra, self.table = extra, nn.Parameter(torch.zeros(64, 32))

    def forward(self, x):
        x = super().forward(self.extra(self, x))
        return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], is_causal=True)[:, 0]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda _, x: x.softmax(-1) + torch.cat([x[..., 16:], x[..., :16]], -1), None),
        (lambda _, x: x.cumsum(1), "cumsum"),
        (lambda _, x: x - x.mean(), "mean"),
        (lambda _, x: x.roll(1, 1), "roll"),
        (lambda _, x: x @ (x.mT @ x), "bmm"),
        (lambda _, x: F.conv1d(x.mT, x.new_ones(32, 32, 3), padding=1).mT, "convolution"),
        (lambda _, x: x * torch.arange(x.shape[1], device=x.device)[:, None], "arange"),
        (lambda layer, x: x + layer.table[: x.shape[1]], "slice"),
    ],
)
def test_a_row_is_split_only_where_its_tokens_stay_apart(extra, cause):
    model = nn.Sequential(nn.Embedding(256, 32), Mixer(extra), Mixer(extra), nn.Linear(32, 256))
    facts = survey(model, PLAIN_PLAN).facts
    assert (
        f"outside its attention, for aten::{cause}" in facts.context_obstacle if cause else not facts.context_obstacle
    )
    assert f"outside its split modules, for {f'aten::{cause}' if cause else 'attention'}" in facts.sequence_obstacle


def test_a_model_that_takes_only_some_lengths_is_still_surveyed():
    in_pairs = Mixer(lambda _, x: x.unflatten(1, (-1, 2)).flatten(1, 2))
    facts = survey(
        nn.Sequential(nn.Embedding(256, 32), in_pairs, copy.deepcopy(in_pairs), nn.Linear(32, 256)), None
    ).facts
    assert facts.context_obstacle == "it fails on a row of 13 tokens, with RuntimeError"


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("kind", "sizes", "cause"),
    [
        ("mistral", {"sliding_window": 8}, "a sliding window"),
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "aten::max"),
    ],
)
def test_attention_that_a_ring_would_change_is_named(kind, sizes, cause):
    assert cause in survey(meta_model(kind, **sizes), None).facts.context_obstacle


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_kernel_of_the_ring_gives_attention_s_gradients(torch_device, backend):
    is_cpu = torch_device.type == "cpu"
    dtype = torch.float32 if is_cpu else torch.bfloat16
    dist.init_process_group("gloo" if is_cpu else "nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch.manual_seed(0)
        inputs = [torch.randn(2, 4, 136, 64, device=torch_device, dtype=dtype, requires_grad=True) for _ in range(3)]
        ours = ring_attention(*inputs, 0.1, getattr(SDPBackend, backend).value, dist.group.WORLD.group_name)[0]
        theirs = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.1)
        gradient = torch.randn_like(theirs)
        found, expected = ((each, *torch.autograd.grad(each, inputs, gradient)) for each in (ours, theirs))
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(found, expected, **({} if is_cpu else {"atol": 0.03, "rtol": 0.03}))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"cp": 3}, "cp has to divide"),
        ({"ep": 2}, "needs a model with experts"),
        ({"interleave": 2}, "chunks do not match"),
    ],
)
def test_a_layout_that_was_edited_wrongly_is_refused(change, fault, plain_fields):
    with pytest.raises(memplan.BadInput, match=fault):
        memplan.Layouts(plain_fields | {"layouts": [plain_fields["layouts"][0] | change]})


def test_a_plan_for_a_layer_that_its_stage_lacks_is_refused(plain_fields):
    layout = plain_fields["layouts"][0]
    stages = [each | {"plans": [{"layers": [4], "recompute": [], "offload": []}]} for each in layout["stages"]]
    with pytest.raises(memplan.BadInput, match="names a layer that the stage does not have"):
        memplan.Layouts(plain_fields | {"layouts": [layout | {"stages": stages}]})
