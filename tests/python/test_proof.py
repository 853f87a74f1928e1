"""`plan` compares the traced runs with and without a plan, and drops a measure that changes training."""

import copy
import dataclasses
import functools

import memplan
import pytest
import torch
import torch.nn.functional as F
from generated.measures import EXACT, plan_with
from memplan import DoesNotFit, Plan, Unsupported
from memplan._api.step import tracer_for
from memplan._executor.paged import Paged
from memplan._formats.codec import from_json
from memplan._formats.job import StepProgram
from memplan._formats.plan import PlanData
from memplan._planning.differences import differences, observations_of, parting_line
from memplan._torch.internals import unobserved
from memplan._tracing.settings import parse_settings
from torch import nn

LOOP = """
model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(17))).cuda()
backbone, head = torch.optim.AdamW(model[0].parameters()), torch.optim.AdamW(model[1:].parameters())
for step in range(3):
    model(torch.randn(ROWS, 1024).cuda()).square().mean().backward()
    if step >= FIRST:
        backbone.step()
    head.step()
    model.zero_grad()
    #HABIT
"""


@pytest.fixture
def plan_loop(memplan_cli, write_script):
    def run(budget="260MiB", rows="4", first=0, habit="", status=0):
        script = write_script(LOOP.replace("ROWS", rows).replace("FIRST", str(first)).replace("#HABIT", habit))
        options = ("--exact", "--gpu", "l4", "--budget", budget, "--steps", "all", "-o", "plan.json")
        outcome = memplan_cli("plan", *options, script, status=status)
        return outcome, Plan.load("plan.json").to_dict() if status == 0 else None

    return run


def ruled_out(plan):
    return [note for note in plan["assumptions"] if "is ruled out" in note]


def test_an_ordinary_loop_is_proved_with_what_it_reads_and_saves(plan_loop):
    habit = "model[3].weight.norm().item(); torch.save([model.state_dict(), head.state_dict()], 'last.pt')"
    outcome, plan = plan_loop(rows="__import__('random').randint(2, 64)", habit=habit)
    # Each step has a loss, a norm, and 34 parameters with two moments each. It saves those, and the head's moments.
    each_step = 2 + 34 * 3 + 34 + 32 * 2
    assert plan["proof"] == {"values": 3 * each_step + 34, "unproved": 0}
    assert plan["state"] and not ruled_out(plan) and "Proved on the traced steps: 640 values" in outcome.stdout


def test_an_optimizer_that_is_not_stepped_yet_rules_out_updates_in_the_backward_pass(plan_loop):
    plan = plan_loop(first=100)[1]
    assert not plan["state"]["update_in_backward"]
    assert [note.partition(":")[0] for note in ruled_out(plan)] == ["Updating during the backward pass is ruled out"]
    assert "train.py:" in ruled_out(plan)[0]


def test_values_that_depend_on_the_clock_are_named_and_not_blamed_on_the_plan(plan_loop):
    plan = plan_loop(habit="(model[0].bias * __import__('time').time()).sum().item()")[1]
    assert plan["proof"]["unproved"] == 3 and not ruled_out(plan)
    assert any("3 values differ from run to run" in note for note in plan["assumptions"])


def test_a_run_that_does_other_work_than_the_first_confirms_nothing(plan_loop):
    outcome, _ = plan_loop(rows="1 + int.from_bytes(__import__('os').urandom(2))", status=2)
    assert "did other work when it was run again" in outcome.stderr and "a call of Sequential on" in outcome.stderr


def test_every_measure_that_is_not_tiled_keeps_every_identity():
    class Blocks(nn.Module):
        def __init__(self):
            super().__init__()
            layers = (nn.Linear(512, 512), nn.BatchNorm1d(512), nn.GELU(), nn.Dropout(0.1))
            self.blocks = nn.ModuleList(copy.deepcopy(nn.Sequential(*layers)) for _ in range(3))

        def forward(self, x):
            for block in self.blocks:
                x = x + block(x)
            return x

    def step(model, optimizer):
        model(torch.randn(512, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    model, settings = Blocks(), parse_settings("h100", None, None, 3, "balanced")
    tracer = tracer_for(model, torch.optim.AdamW(model.parameters()), step, settings)
    trace = functools.partial(dataclasses.replace(tracer, observes=True).trace, StepProgram())
    plain = trace()
    # No two values share an identity by accident.
    values = {what: each for what, each in observations_of(plain).values.items() if " at the end" not in what}
    assert len(set(values.values())) == len(values)
    for seed, measures in enumerate([*EXACT, "cpu_update", "overlapped_update", "fused_adam", " ".join(EXACT)]):
        fields = plan_with(model, measures.split(), seed).to_dict()
        if fields["state"]:
            fields["state"]["chunk_bytes"] = 2 << 20
        planned = trace(plan=from_json(fields, PlanData))
        assert observations_of(planned).values.keys() == observations_of(plain).values.keys()
        assert not differences(plain, planned), (measures, parting_line(plain, planned))


def build():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    return model, torch.optim.SGD(model.parameters(), 0.01)


def test_a_write_that_misses_the_weights_on_the_host_is_found():
    def step(model, optimizer):
        model(torch.randn(4, 1024)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for value in model.state_dict().values():
            # This is what a state_dict of copies would do.
            (value.clone() if isinstance(value, Paged) else value).mul_(0.9)

    with pytest.raises(DoesNotFit, match=r"Keeping weights on the host is ruled out: .* part at .*test_proof.py:\d+"):
        memplan.plan(*build(), step, gpu="h100", budget="160MiB", exact=True)


class Lookup(nn.Module):
    def __init__(self, is_hidden):
        super().__init__()
        self.linear, self.is_hidden = nn.Linear(256, 256), is_hidden
        self.register_buffer("table", torch.randn(32, 256))

    def forward(self, x):
        found = F.embedding(x[:, :32].argmax(-1), self.table)
        result = F.dropout(self.linear(x) * found, 0.1)
        # A write that the tape cannot see makes a recomputed lookup read the new table.
        with unobserved() if self.is_hidden else torch.no_grad():
            self.table.data.mul_(0.9)
        return result


def plan_lookups(is_hidden):
    def step(model, optimizer):
        model(torch.randn(16384, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = nn.Sequential(*(Lookup(is_hidden) for _ in range(4)))
    choices = {f"Sequential.{number}": "recompute" for number in range(4)}
    return memplan.plan(model, torch.optim.SGD(model.parameters(), 0.1), step, gpu="h100", choices=choices).to_dict()


def test_recomputation_keeps_identities_unless_an_operand_has_changed():
    assert plan_lookups(is_hidden=False)["proof"]["values"] > 0
    with pytest.raises(Unsupported, match="Recomputing activations is ruled out: the plan changes Sequential"):
        plan_lookups(is_hidden=True)
