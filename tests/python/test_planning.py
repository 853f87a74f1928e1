"""`memplan plan` and `memplan.plan`, from the search to the run."""

import dataclasses
import gzip
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import memplan
import numpy as np
import pytest
import torch
from memplan import BadInput, DoesNotFit, MemplanError, Plan
from memplan._base.sizes import parse_size
from memplan._formats.codec import from_json
from memplan._formats.plan import PlanData
from memplan._formats.survey import SectionRun, Survey, SurveyOp, SurveyParameter, SurveyValue
from memplan._gpus.cache import Cache
from memplan._gpus.catalog import find_gpu
from memplan._native import _core
from memplan._planning.validator import check_against_survey
from memplan._planning.verification import difference
from memplan._worker.on_gpu.sampling import shorten
from planned import VOCABULARY, Model, assert_same, next_token_loss, plan_for

MIB = 1 << 20
SCRIPT = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(1024), nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024))
    def forward(self, x):
        return x + self.mlp(self.norm(x))

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(8000, 1024), *(Block() for _ in range(LAYERS)), nn.Linear(1024, 8000)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for step in range(3):
    tokens = torch.randint(8000, (int(sys.argv[1]),), device="cuda")
    logits = model(tokens)
    F.cross_entropy(logits, tokens).backward()
    #HABIT
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def planned(memplan_cli, write_script):
    def run(budget, *options, habit="", rows=4096, layers=8, status=0):
        script = write_script(SCRIPT.replace("#HABIT", habit).replace("LAYERS", str(layers)))
        outcome = memplan_cli(
            "plan", "--gpu", "h100", "--budget", budget, "-o", "plan.json", *options, script, rows, status=status
        )
        return script, outcome, Plan.load("plan.json").to_dict() if status == 0 else None

    return run


def test_a_plan_fits_when_it_is_traced_and_refuses_more(planned, memplan_cli):
    script, outcome, plan = planned("1GiB")
    assert (
        outcome.report["peak_reserved"]
        == plan["predicted"]["peak_reserved"]
        <= 1 << 30
        < plan["unplanned"]["peak_reserved"] / 2
    )
    assert plan["chunked_losses"] and plan["state"]["update_in_backward"] and "saves" in outcome.stdout
    assert len(plan["models"]) == 1
    times = [point["seconds_per_step"] for point in plan["curve"]]
    assert times[0] > times[-1] > 0
    assert (
        memplan_cli("trace", "--plan", "plan.json", script, 4096).report["peak_reserved"]
        == plan["predicted"]["peak_reserved"]
    )
    assert "inputs up to [4096]" in memplan_cli("trace", "--plan", "plan.json", script, 4097, status=2).stderr
    script.write_text(script.read_text().replace("4096", "2048"))
    assert "another model" in memplan_cli("trace", "--plan", "plan.json", script, 4096, status=2).stderr


def test_a_script_that_fits_is_left_alone(planned):
    _, outcome, plan = planned("20GiB")
    assert not (plan["segments"] or plan["state"] or plan["chunked_losses"]) and "needs no change" in outcome.stdout


def test_a_plan_with_no_measure_stops_watching_calls_once_it_has_its_model(planned, memplan_cli):
    habit = (
        "model[0].register_forward_hook(lambda *_: print('watched:', "
        "any(each.filename.endswith('attach.py') for each in __import__('traceback').extract_stack())))"
    )
    script, _, _ = planned("20GiB", habit=habit, layers=1)
    outcome = memplan_cli("trace", "--plan", "plan.json", script, 4096)
    assert re.findall("watched: (.*)", outcome.stdout + outcome.stderr) == ["True", "False", "False"]


@pytest.mark.parametrize(
    "habit",
    [
        "nn.utils.clip_grad_norm_(model.parameters(), 1)",
        "optimizer.param_groups[0]['lr'] /= 2",
        "model[0].weight.norm()",
        "if step % 2: continue",
    ],
)
def test_a_script_that_needs_its_gradients_keeps_them(planned, habit):
    source = habit.replace("step % 2", "step == 0")
    assert not planned("1200MiB", habit=source)[2]["state"]["update_in_backward"]


def test_logits_that_are_read_are_not_chunked_and_exact_changes_no_rounding(planned):
    _, _, plan = planned("1500MiB", habit="logits.topk(5)")
    assert not plan["chunked_losses"] and any("reads the logits" in note for note in plan["assumptions"])
    plan = planned("1200MiB", "--exact")[2]
    assert (
        not plan["chunked_losses"]
        and not plan["state"]["fused"]
        and {chunk["update"] for chunk in plan["state"]["chunks"]} == {"gpu"}
    )


def test_logits_that_are_read_after_the_update_are_not_chunked(memplan_cli, write_script):
    source = SCRIPT.replace("LAYERS", "8").replace("1e-4", "1e-4, foreach=False") + "    logits.argmax(-1)\n"
    memplan_cli("plan", "--gpu", "h100", "--budget", "1500MiB", "-o", "plan.json", write_script(source), 4096)
    plan = Plan.load("plan.json").to_dict()
    assert not plan["chunked_losses"] and any("reads the logits of" in note for note in plan["assumptions"])


@pytest.mark.parametrize("is_head", [True, False])
def test_an_embedding_is_chunked_if_it_serves_as_the_output_layer(is_head):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(32000, 128)
            self.blocks = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(12)))

        def forward(self, tokens):
            x = self.blocks(self.embed(tokens) + torch.arange(128))
            return x @ self.embed.weight.T if is_head else x[:, :100]

    def step(model, optimizer):
        tokens = torch.randint(100, (8192 if is_head else 131072,))
        torch.nn.functional.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    model = Tied()
    plan = memplan.plan(model, torch.optim.AdamW(model.parameters()), step, gpu="h100", budget="900MiB", steps=3)
    assert plan.to_dict()["unplanned"]["peak_reserved"] > 900 * MIB
    assert [each["module"] for each in plan.to_dict()["chunked_losses"]] == ["Tied.embed.weight"] * is_head
    # There is room for chunks that take longer to compute than to launch.
    assert all(each["rows"] >= 1024 for each in plan.to_dict()["chunked_losses"])


def test_a_model_larger_than_the_budget_loads(planned):
    plan = planned("500MiB", rows=512, layers=24)[2]
    assert plan["predicted"]["peak_reserved"] < 24 * 32 * MIB and plan["state"]["slots"]


@pytest.mark.parametrize("home", ["cpu", "meta"])
def test_the_python_api_plans_a_model_larger_than_the_budget(home):
    def step(model, optimizer):
        model(torch.randn(64, 1024, device=model[0].bias.device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, device=home) for _ in range(80)))
    optimizer = torch.optim.AdamW(model.parameters())
    plan = memplan.plan(model, optimizer, step, gpu="h100", budget="250MiB", steps=3)
    assert plan.to_dict()["predicted"]["peak_reserved"] <= 250 * MIB


def test_a_step_that_python_limits_says_so_and_is_not_followed_op_by_op_without_need(planned):
    plan = planned("1100MiB", rows=64)[2]
    assert plan["state"]["update_in_backward"] and not plan["segments"]
    assert any("Python limits" in note for note in plan["assumptions"])
    assert not any("Python limits" in note for note in planned("6GiB", rows=32768)[2]["assumptions"])


def test_a_slower_host_lengthens_only_a_step_that_waits_for_it(planned):
    def seconds(microseconds):
        Cache().store([], [dataclasses.replace(find_gpu("h100"), host_microseconds_per_op=microseconds)])
        plans = planned("1100MiB", rows=64)[2], planned("6GiB", rows=32768)[2]
        return [plan["predicted"]["seconds_per_step"] for plan in plans]

    short_kernels, long_kernels = zip(seconds(20), seconds(40), strict=True)
    assert short_kernels[1] > 1.5 * short_kernels[0]
    assert long_kernels[1] == pytest.approx(long_kernels[0], rel=0.02)


def test_long_inputs_are_chunked_by_token(planned):
    assert len(planned("3GiB", rows=65536, layers=2)[2]["token_chunks"]) == 2


def test_the_host_is_a_budget_and_the_floor_is_given(planned):
    assert planned("1400MiB", "--host-budget", "100MiB")[2]["predicted"]["host_bytes"] <= 100 * MIB
    Path("plan.json").unlink()
    outcome = planned("600MiB", "--host-budget", "1MiB", status=1)[1]
    assert (
        "The leanest needs" in outcome.stdout and "optimizer state" in outcome.stdout and not Path("plan.json").exists()
    )
    needs = {what: parse_size(size, 0) for what, size in re.findall(r"- (.+): about ([\d.]+ .iB)", outcome.stdout)}
    floor, weights = int(re.search(r"\((\d+) bytes\)", outcome.stdout)[1]), 8 * 2 * 1024 * 4096 + 2 * 8000 * 1024
    # Adam's two moments go from four bytes to one.
    assert floor - needs["8-bit optimizer state"] == pytest.approx(6 * weights, rel=0.02)
    assert needs["4-bit frozen weights, with LoRA trained in their place"] < needs["8-bit optimizer state"]


def test_the_python_api_plans_a_model_on_the_cpu_and_trains_it_the_same():
    def build():
        torch.manual_seed(0)
        return (model := Model()), torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        next_token_loss(model, torch.randint(VOCABULARY, (96, 128))).backward()
        optimizer.step()
        optimizer.zero_grad()

    plan = memplan.plan(*build(), step, gpu="h100", budget="330MiB", steps=3, exact=True)
    assert plan.to_dict()["segments"]
    plan.save("plan.json")
    weights = []
    for with_plan in (False, True):
        model, optimizer = build()
        if with_plan:
            Plan.load("plan.json").apply(model, optimizer)
        step(model, optimizer)
        weights.append(dict(model.state_dict()))
    assert_same(*weights)
    with pytest.raises(DoesNotFit, match="leanest"):
        memplan.plan(*build(), step, gpu="h100", budget="20MiB", steps=3)


def test_a_damaged_plan_is_refused_with_the_field():
    good = plan_for(Model(), 1, [("host", "gpu", "gpu", "gpu")]).to_dict()
    for text, reason in (
        (json.dumps(good)[:-9], "as JSON"),
        ("[" * 100_000, "nests too deeply"),
        (json.dumps(good | {"format": 2}), "upgrade"),
        (json.dumps(good | {"cap": -1}), "plan.cap"),
        (json.dumps(good | {"state": good["state"] | {"slots": 1}}), "two slots"),
        (
            json.dumps(good).replace('"update": "gpu"', '"update": "cpu_overlapped"').replace('"host"', '"gpu"'),
            "can overlap",
        ),
        (
            json.dumps(good | {"segments": [{"module": "M", "recompute": [1], "offload": []}]}),
            r"segments\[0\].recompute",
        ),
    ):
        Path("plan.json").write_text(text)
        with pytest.raises(BadInput, match=reason):
            Plan.load("plan.json")
    Path("plan.json").write_text(json.dumps(good), encoding="utf-16")
    assert Plan.load("plan.json").to_dict() == good


def test_the_validator_rejects_what_the_survey_does_not_allow():
    plan = plan_for(Model()).to_dict()
    ops = [SurveyOp("mm#0", recomputable=True), SurveyOp("empty#0", recomputable=False)]
    run = SectionRun(
        name="M", ops=ops, values=[SurveyValue("mm#0", allocation=4), SurveyValue("mm#0<1", allocation=-1)]
    )
    weight = SurveyParameter(name="M.w", model="M", allocation=0, bytes=1024, elements=256, pageable=True)
    survey = Survey(runs=[run], parameters=[weight], updates_separately=True, steady_schedule=True)
    chunk = {"weights": "host", "gradients": "gpu", "state": "gpu", "update": "gpu", "parameters": ["M.w"]}
    state = {
        "update_in_backward": False,
        "fused": False,
        "chunk_bytes": 1024,
        "slots": 2,
        "prefetch": 1,
        "chunks": [chunk],
    }
    check_against_survey(
        from_json(
            plan | {"state": state, "segments": [{"module": "M", "recompute": ["mm#0"], "offload": ["mm#0"]}]}, PlanData
        ),
        survey,
        False,
    )
    for change, reason in (
        ({"segments": [{"module": "M", "recompute": ["empty#0"], "offload": []}]}, "cannot be recomputed"),
        ({"segments": [{"module": "M", "recompute": [], "offload": ["mm#0<1"]}]}, "no activation"),
        ({"state": state | {"update_in_backward": True}}, "needs its gradients"),
        ({"state": state | {"chunk_bytes": 512}}, "larger than a slot"),
    ):
        with pytest.raises(MemplanError, match=reason):
            check_against_survey(from_json(plan | change, PlanData), survey, False)


@pytest.mark.libraries
@pytest.mark.parametrize("seed", range(20))
def test_the_search_is_within_two_percent_of_the_optimum_that_highs_proves(seed):
    from scipy import optimize

    rng, stages, lanes, slots, options = random.Random(seed), 3, 6, 8, 6
    groups = []
    for _ in range(rng.randint(6, 16)):
        first, size = rng.randrange(slots), rng.uniform(1, 5)
        kept = [1, *(rng.random() for _ in range(options - 2)), 0]
        groups.append(
            [
                (
                    [(1 - k) * size * rng.random() * (rng.random() < 0.3) for _ in range(stages * lanes)],
                    [k * size * (s >= first) + rng.random() / 4 for s in range(slots)],
                )
                for k in kept
            ]
        )
    seconds, memory = (np.array([option[part] for group in groups for option in group]).T for part in (0, 1))
    fixed, capacity = (
        [float(i % lanes == 0) for i in range(stages * lanes)],
        memory[-1, ::options].sum() * rng.uniform(0.3, 0.8),
    )

    picks = _core.choose((fixed, [0] * slots), groups, [capacity] * slots)
    chosen = [group * options + pick for group, pick in enumerate(picks)]
    assert memory[:, chosen].sum(1).max() <= capacity
    ours = (seconds[:, chosen].sum(1) + fixed).reshape(stages, lanes).max(1).sum()
    count = seconds.shape[1]
    constraints = [
        optimize.LinearConstraint(
            np.hstack([np.kron(np.eye(len(groups)), np.ones(options)), np.zeros((len(groups), stages))]), 1, 1
        ),
        optimize.LinearConstraint(np.hstack([memory, np.zeros((slots, stages))]), ub=capacity),
        optimize.LinearConstraint(
            np.hstack([seconds, -np.kron(np.eye(stages), np.ones((lanes, 1)))]), ub=-np.array(fixed)
        ),
    ]
    proven = optimize.milp([0] * count + [1] * stages, constraints=constraints, integrality=[1] * count + [0] * stages)
    assert proven.success and ours <= 1.02 * proven.fun


TIMED_JOB = Path(__file__).parents[2] / "bench/jobs/timed.py"


def recorded_run(job):
    return json.loads(gzip.decompress((Path(__file__).parents[1] / f"data/planned/{job}.json.gz").read_bytes()))


@pytest.mark.libraries
@pytest.mark.parametrize(
    "job", ["bart_fp32", "gpt2_fp32", "mixtral_small", "adamw_8bit", "liger_llama", "compiled_llama"]
)
def test_a_plan_is_traced_as_it_ran_on_its_gpu(memplan_cli, job):
    recorded = recorded_run(job)
    Plan(recorded["plan"]).save("plan.json")
    traced = memplan_cli("trace", "--plan", "plan.json", "--steps", "all", TIMED_JOB, job)
    assert traced.report["peak_reserved"] == recorded["peak_reserved"]


@pytest.mark.libraries
@pytest.mark.parametrize("job", ["roberta_fp32", "llava_small"], ids=["GPU limits", "Python limits"])
def test_a_step_is_predicted_as_it_was_timed_on_an_h200(memplan_cli, job):
    recorded = recorded_run(job)
    if microseconds := recorded.get("host_microseconds_per_op"):
        Cache().store([], [dataclasses.replace(find_gpu("h200"), host_microseconds_per_op=microseconds)])
    options = ("--gpu", recorded["plan"]["gpu"], "--budget", recorded["plan"]["budget"], "--steps", 2)
    memplan_cli("plan", *options, "-o", "plan.json", TIMED_JOB, job)
    predicted = Plan.load("plan.json").to_dict()["predicted"]
    assert predicted["seconds_per_step"] == pytest.approx(recorded["seconds_per_step"], rel=0.06)


def test_differences_between_runs():
    assert difference({"a": [3, 4]}, {"a": [3, 4]}) == 0 and difference(
        {"a": [3, 4.5]}, {"a": [3, 4]}
    ) == pytest.approx(0.1)
    assert difference({"a": [float("nan")]}, {"a": [1]}) == difference({}, {"a": [1]}) == float("inf")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("habit", "layers", "budget"),
    [("", 24, "700MiB"), ("nn.utils.clip_grad_norm_(model.parameters(), 1)", 8, "1200MiB")],
)
def test_a_plan_verifies_on_the_gpu(planned, memplan_cli, habit, layers, budget):
    script, _, plan = planned(budget, habit=habit, layers=layers, rows=2048)
    found = memplan_cli("verify", "plan.json", script, 2048).report
    assert found["differences"]["gradients"] < 1e-4 and found["peak_reserved"] == pytest.approx(
        plan["predicted"]["peak_reserved"], rel=0.01
    )


@pytest.mark.parametrize("container", [torch.nn.ModuleList, lambda layers: torch.nn.Sequential(*layers)])
def test_a_model_is_cut_down_to_its_first_layers(container):
    layers = [torch.nn.Linear(4, 4) for _ in range(5)]
    layers[4].bias = layers[0].bias
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), container(layers), torch.nn.Linear(4, 3))
    shorten(model, 2)
    assert [name for name, _ in model.named_parameters() if name.endswith("weight")] == [
        "0.weight", "1.0.weight", "1.1.weight", "2.weight"
    ]  # fmt: skip
    assert [layer.weight.numel() for layer in layers] == [16, 16, 0, 0, 0] and layers[0].bias.numel() == 4


@pytest.mark.gpu
def test_a_model_that_does_not_fit_unplanned_is_verified_scaled_down(memplan_cli, write_script):
    # The weights alone take 1.3 GiB.
    small_gpu = "torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])\n"
    script = write_script(small_gpu + SCRIPT.replace("LAYERS", "40"))
    memplan_cli("plan", "--gpu", "h100", "--budget", "700MiB", "-o", "plan.json", script, 512)
    found = memplan_cli("verify", "plan.json", script, 512).report
    assert found["passed"] and found["differences"]["gradients"] < 1e-4 and found["peak_reserved"] <= 700 * MIB
    assert any("have 2 layers" in note for note in found["assumptions"])


@pytest.mark.gpu
def test_the_python_api_trains_a_model_larger_than_the_budget(write_script):
    source = """
    import memplan

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.LayerNorm(1024)) for _ in range(80)))
        return model, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(model, optimizer):
        rows = torch.linspace(-1, 1, 64 * 1024, device=model[0][0].bias.device).view(64, 1024)
        (model(rows) - rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    model, optimizer = build()
    plan = memplan.plan(model, optimizer, step, budget="250MiB", steps=3, exact=True)
    applied = plan.apply(model, optimizer, device="cuda")
    for _ in range(3):
        step(model, optimizer)
    assert torch.cuda.max_memory_reserved() <= 250 * MIB
    applied.remove()
    plain, optimizer = build()
    for _ in range(3):
        step(plain.cuda(), optimizer)
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    """
    done = subprocess.run([sys.executable, write_script(source)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")
def test_running_needs_a_gpu(write_script):
    plan_for(Model()).save("plan.json")
    done = subprocess.run(
        [sys.executable, "-m", "memplan", "run", "plan.json", write_script("")],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 2 and "needs a GPU" in done.stderr


def test_a_page_is_written_when_no_plan_fits_a_run_that_is_too_close_to_call(memplan_cli, write_script):
    script = write_script("""
        data = torch.empty(torch.cuda.mem_get_info()[0] - 200 * MIB, dtype=torch.uint8, device="cuda")
        model = nn.Linear(64, 64).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            model(torch.randn(8, 64, device="cuda")).sum().backward()
            optimizer.step()
    """)
    outcome = memplan_cli("plan", "--exact", "--gpu", "l4", "-o", "plan.json", "--html", "page.html", script, status=1)
    assert "No plan fits" in outcome.stdout and "DOES NOT FIT" in Path("page.html").read_text()


def test_the_rows_add_up_and_the_script_s_output_is_shown_only_on_request_or_failure(planned):
    _, outcome, plan = planned("1200MiB", habit="print('own words')")
    assert "own words" not in outcome.stdout + outcome.stderr
    before, after, rows = plan["unplanned"], plan["predicted"], plan["measures"]
    assert sum(row["saves"] for row in rows) == before["peak_reserved"] - after["peak_reserved"]
    assert sum(row["seconds"] for row in rows) == pytest.approx(after["seconds_per_step"] - before["seconds_per_step"])
    assert "weights on host" in plan["curve"][0]["uses"]
    assert "weights on host" not in plan["curve"][-1]["uses"]
    assert "own words" in planned("80GiB", "--show-output", habit="print('own words')", layers=1)[1].stdout
    assert "own words" in planned("1200MiB", habit="print('own words'); sys.exit(3)", status=2)[1].stderr
