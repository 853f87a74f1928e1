"""`memplan parallel`, and applying what it finds."""

import itertools
import json
import math
import tomllib
from pathlib import Path

import memplan
import pytest
import sharded_training
import torch
from memplan._parallel.deepspeed import DeepSpeedSettings
from memplan._parallel.exports import deepspeed_settings
from memplan._sharding.recomputation import lighten
from msgspec.structs import replace
from torch import nn

TINY = {
    "model_type": "llama", "dtype": "bfloat16", "vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 4096,
    "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": False,
}  # fmt: skip
PLAIN_PLAN = {"*.up": "colwise", "*.down": "rowwise"}


def with_measures(fields):
    """Each layout as it was found, and again in single rows with every measure that the search may choose."""
    varied = []
    for layout in fields["layouts"]:
        passes = layout["micro_batch"] * layout["micro_batches"] * layout["accumulation"]
        stages = [
            stage | {"recomputed": stage["layers"] // 2, "offloaded": 1, "lightened": 1} for stage in layout["stages"]
        ]
        schedule = {"micro_batch": 1, "micro_batches": layout["pp"], "accumulation": passes // layout["pp"]}
        offloads = layout["shard"] > 1 or fields["gpus"] == 1
        varied += [
            layout,
            layout | schedule | {"stages": stages, "output": "chunked", "offload_state": offloads},
        ]
    return fields | {"layouts": varied}


@pytest.mark.parametrize(
    ("kind", "processes"),
    [
        ("plain", 2),
        pytest.param("untied", 2, marks=pytest.mark.libraries),
        pytest.param("bert", 2, marks=pytest.mark.libraries),
        pytest.param("tied", 4, marks=pytest.mark.libraries),
        pytest.param("tied", 1, marks=[pytest.mark.libraries, pytest.mark.gpu]),
    ],
)
def test_applied_layouts_give_one_process_s_gradients(kind, processes):
    model, plan = sharded_training.build(kind), PLAIN_PLAN if kind == "plain" else None
    found = memplan.parallel(model, gpus=processes, batch=8, seq=16, gpu="h100", tensor_plan=plan)
    every = {each for each in itertools.product((1, 2, 4), repeat=4) if torch.tensor(each).prod() == processes}
    every -= {(1, 1, 2, 1)} if kind == "bert" else set()
    assert {(each.dp, each.shard, each.tp, each.pp) for each in found} == every
    Path("layouts.json").write_text(json.dumps(with_measures(found.to_dict())))
    assert sharded_training.launch(processes, kind, "layouts.json") == 2 * len(every)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = (
            nn.Linear(8, 32).requires_grad_(False),
            nn.ModuleList(sharded_training.Block() for _ in range(2)),
        )

    def forward(self, x):
        x = start = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x + start


def test_a_skip_connection_rules_out_a_pipeline():
    asked = {
        "gpus": 2,
        "batch": 4,
        "example": [torch.ones(3, 8)],
        "loss": lambda model, x: model(x).mean(),
        "gpu": "h100",
    }
    with pytest.raises(
        memplan.DoesNotFit, match=r"(?s)nearest that works is on 2 GPUs.*no pipeline can be made: more than"
    ):
        memplan.parallel(Skipping(), pp=2, **asked)
    with pytest.raises(memplan.BadInput, match="use torchrun"):
        memplan.parallel(Skipping(), **asked)[0].apply(Skipping())


def test_a_modelled_peak_is_near_the_traced_one():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(256, 32), *(sharded_training.Block() for _ in range(24)), nn.Linear(32, 256))
    asked = {"gpus": 4, "batch": 4, "seq": 1 << 18, "gpu": "h100"}
    modelled = next(each for each in memplan.parallel(model, **asked) if not each.confirmed)
    traced = memplan.parallel(model, dp=modelled.dp, shard=modelled.shard, pp=modelled.pp, **asked)[0]
    assert modelled.peak_reserved == pytest.approx(traced.peak_reserved, rel=0.1)


def test_a_lightened_layer_draws_the_same_dropout(torch_device):
    gradients = []
    for dropout in (0.0, 0.3):
        for change in (lambda _: None, lighten):
            torch.manual_seed(0)
            change(layer := nn.TransformerEncoderLayer(32, 2, 64, dropout).to(torch_device))
            layer(torch.randn(8, 2, 32, device=torch_device)).square().sum().backward()
            gradients.append([parameter.grad for parameter in layer.parameters()])
        assert all(map(torch.equal, *gradients[-2:]))


@pytest.mark.parametrize("in_place", [False, True])
def test_cheap_ops_are_recomputed_first(in_place):
    blocks = (
        nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(in_place), nn.GELU(), nn.GELU(), nn.Linear(4096, 1024))
        for _ in range(8)
    )
    asked = {"example": [torch.ones(1, 16384, 1024)], "loss": lambda model, x: model(x).sum(), "gpu": "h100"}
    with torch.device("meta"):
        (layout,) = memplan.parallel(nn.Sequential(*blocks), gpus=1, batch=1, budget="7GiB", **asked)
    assert layout.confirmed
    (stage,) = layout.stages
    assert stage["recomputed"] == 0
    assert {key.split("#")[0] for plan in stage["plans"] for key in plan["recompute"]} == {"gelu"}


class BareTie(Skipping):
    def __init__(self):
        super().__init__()
        self.first = nn.Embedding(256, 32)

    def forward(self, tokens):
        return self.blocks[1](self.blocks[0](self.first(tokens))) @ self.first.weight.T


def test_a_weight_that_is_used_bare_is_sharded_with_the_rest():
    found = memplan.parallel(BareTie(), gpus=2, batch=4, seq=8, gpu="h100")
    assert [(each.confirmed, each.pp) for each in found] == [(True, 1)] * 2
    assert "it shares weights" in repr(found)


@pytest.fixture
def parallel(memplan_cli):
    def run(*options, status=0, gpus=8, batch=16):
        Path("config.json").write_text(json.dumps(TINY))
        return memplan_cli(
            "parallel",
            "--gpu",
            "h100",
            "--gpus",
            gpus,
            "config.json",
            "--batch",
            batch,
            "--seq",
            "1k",
            *options,
            status=status,
        )

    return run


@pytest.mark.libraries
def test_layouts_are_ranked_and_the_others_explained(parallel):
    report = parallel("--budget", "1500MiB").report
    layouts, reasons = report["layouts"], " ".join(each["reason"] for each in report["rejected"])
    assert layouts[0]["confirmed"]
    assert [each["seconds_per_step"] for each in layouts] == sorted(each["seconds_per_step"] for each in layouts)
    assert all(
        each["dp"] * each["shard"] * each["tp"] * each["pp"] == 8 and each["peak_reserved"] <= 1500 << 20
        for each in layouts
    )
    assert len(layouts) + len(report["rejected"]) == 20
    assert "tp 4 does not divide the 2 key-value heads" in reasons
    assert "more stages than the 4 layers" in reasons


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("options", "gpus", "reason", "nearest"),
    [
        (("--tp", 4), 8, "key-value heads", {"tp": 2}),
        (("--pp", 8), 8, "more stages", {"pp": 4}),
        (("--dp", 3), 3, "does not divide", {"dp": 1, "pp": 3}),
        (("--dp", 7), 7, "does not divide", {"dp": 8}),
    ],
)
def test_an_impossible_request_gets_the_nearest_layout(parallel, options, gpus, reason, nearest):
    outcome = parallel(*options, gpus=gpus, status=1)
    assert reason in outcome.stdout
    assert outcome.report["layouts"] == []
    assert nearest.items() <= outcome.report["nearest"].items()


@pytest.mark.libraries
def test_nothing_fits(parallel):
    assert "at its leanest it needs" in parallel("--budget", "100MiB", status=1).stdout


@pytest.mark.libraries
def test_deepspeed_runs_its_export(parallel):
    outcome = parallel("--shard", 8, "--zero", 2, "--write-deepspeed", "ds.json", batch=8)
    assert outcome.assumes("A traced figure is of DeepSpeed's own run")
    assert json.loads(Path("ds.json").read_text())["zero_optimization"]["stage"] == 2
    best = memplan.Layouts(outcome.report)[0]._data
    offloading = deepspeed_settings(replace(best, zero=3, offload_state=True), "bfloat16", TINY["hidden_size"])
    Path("ds.json").write_text(json.dumps(offloading))
    (leaner,) = parallel("--deepspeed", "ds.json", "--allocator", best.allocator, batch=8).report["layouts"]
    assert (leaner["zero"], leaner["offload_state"], leaner["micro_batch"]) == (3, True, best.micro_batch)
    assert leaner["peak_reserved"] < best.peak_reserved


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("options", "kind"), [(("--dp", 8), "MULTI_GPU"), (("--dp", 2, "--shard", 4, "--budget", "1200MiB"), "FSDP")]
)
def test_accelerate_runs_its_export(parallel, options, kind):
    outcome = parallel(*options, "--write-accelerate", "accelerate.yaml", batch=8)
    assert json.loads(Path("accelerate.yaml").read_text())["distributed_type"] == kind
    assert outcome.report["layouts"][0]["confirmed"]
    assert outcome.assumes("A traced figure is of Accelerate's own run")
    assert not outcome.assumes("checkpointing on")


@pytest.mark.libraries
def test_torchtitan_runs_its_export(memplan_cli):
    """The config has the sizes of torchtitan's smallest Llama."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "vocab_size": 2048}
    Path("config.json").write_text(json.dumps(TINY | sizes | {"num_attention_heads": 16, "num_key_value_heads": 16}))
    degrees = ("--shard", 2, "--cp", 2, "--tp", 2, "--pp", 2, "--interleave", 2)
    asked = ("--gpu", "h100", "--gpus", 8, "--batch", 2, "--seq", "1k", "--write-torchtitan", "job.toml")
    outcome = memplan_cli("parallel", *asked, *degrees, "config.json")
    assert outcome.report["layouts"][0]["confirmed"]
    assert outcome.assumes("A traced figure is of torchtitan's own run")
    settings = tomllib.loads(Path("job.toml").read_text())
    assert settings["model"] == {"name": "llama3", "flavor": "debugmodel"}
    degrees = [value for key, value in settings["parallelism"].items() if key.endswith("degree")]
    assert math.prod(degrees) == 8
    assert len(settings["parallelism"]["module_fqns_per_model_part"]) == 4


@pytest.mark.libraries
def test_an_export_that_was_not_traced_says_so(parallel):
    outcome = parallel("--shard", 8, "--write-torchtitan", "job.toml")
    assert outcome.assumes("Its run was not traced, since torchtitan 0.2 has no model of these sizes")
    assert "model" not in tomllib.loads(Path("job.toml").read_text())


def test_deepspeed_s_numbers_are_elements_and_auto_is_shown():
    zero = {"stage": 2, "reduce_bucket_size": "auto", "allgather_bucket_size": 2e8, "sub_group_size": "5e8"}
    settings = DeepSpeedSettings(
        {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 4},
        "ds.json",
    )
    assert {
        "reduce_bucket_size": 4096**2,
        "allgather_bucket_size": 2 * 10**8,
        "sub_group_size": "5e8",
    }.items() <= settings.resolved(4096, "bfloat16", 2, 4)["zero_optimization"].items()
    assert settings.batches(8, 64) == (2, 4)
    assert "16,777,216" in settings.notes[0]


@pytest.mark.parametrize(
    "fields", [[], {"zero_optimization": 3}, {"zero_optimization": {"stage": 4}}, {"zero_optimization": {"stage": [1]}}]
)
def test_bad_deepspeed_settings_are_refused(fields):
    with pytest.raises(memplan.BadInput, match=r"ds\.json"):
        DeepSpeedSettings(fields, "ds.json")
