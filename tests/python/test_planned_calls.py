"""A plan replaces a module's call only if that gives the same, and never drops a measure without a word."""

import copy
import cProfile
import sys
import warnings
import weakref

import memplan
import pytest
import torch
import torch.nn.functional as F
from generated.program import Program
from generated.script import Model
from generated.trial import first_difference
from memplan import Unsupported
from memplan._executor.activations import _Trip
from memplan._executor.compiled import stance
from memplan._executor.structure import output_projection_of
from memplan._sharding.losses import chunk_loss
from planned import assert_same, plan_for
from torch import nn
from torch.nn.modules import module as every_module

MLPS, BLOCKS = [f"M.blocks.{number}.mlp" for number in range(3)], [f"M.blocks.{number}" for number in range(3)]
FALLBACKS = {"token_chunks": {"tokens": MLPS}, "micro_batches": {"batches": BLOCKS}}


def build(device):
    torch.manual_seed(0)
    return Model().to(device, torch.float64), torch.randint(40, (4, 5)).to(device)


def gradients(model, tokens, call=None):
    model.zero_grad()
    F.cross_entropy((model if call is None else call)(tokens).flatten(0, 1), tokens.flatten()).backward()
    return [parameter.grad for parameter in model.parameters()]


def subclassed(head, **methods):
    head.__class__ = type("Head", (nn.Linear,), methods)


def eighth(module, values, head=None):
    return (values[0] / 8,) if head in (None, module) else None


ALTERATIONS = {
    "instance forward": lambda head: setattr(head, "forward", lambda x: F.linear(x, head.weight, head.bias) / 8),
    "subclass forward": lambda head: subclassed(head, forward=lambda self, x: nn.Linear.forward(self, x) / 8),
    "subclass call": lambda head: subclassed(head, __call__=lambda self, x: nn.Linear.__call__(self, x) / 8),
    "pre-hook": lambda head: head.register_forward_pre_hook(eighth),
    "backward pre-hook": lambda head: head.register_full_backward_pre_hook(eighth),
    "global pre-hook": lambda head: every_module.register_module_forward_pre_hook(lambda *call: eighth(*call, head)),
}


@pytest.mark.parametrize("by", ["plan", "layout"])
@pytest.mark.parametrize("name", ALTERATIONS)
def test_an_output_layer_that_is_altered_later_is_called(torch_device, request, name, by):
    (plain, tokens), (model, _) = build(torch_device), build(torch_device)
    plan_for(model, loss_rows=6).apply(model) if by == "plan" else chunk_loss(model, "head")
    before = gradients(plain, tokens)
    assert output_projection_of(model) is model.head
    for handle in filter(None, (ALTERATIONS[name](each.head) for each in (plain, model))):
        request.addfinalizer(handle.remove)
    with pytest.warns(UserWarning, match="its loss is not chunked"):
        found = gradients(model, tokens)
    assert_same(found, gradients(plain, tokens), 1e-12)
    assert not torch.allclose(found[0], before[0]) and output_projection_of(model) is None


EFFECTS = [
    "activation_on_self_in_second_loss",
    "activations_in_list_in_second_loss",
    "attribute_changed_before_backward",
    "backward_pre_hooks",
    "call_counter",
    "counter_outside_the_model",
    "forward_hooks",
    "global_forward_pre_hook",
    "mlp_forward_replaced",
    "python_random_in_forward",
    "scaled_by_length",
    "tokens_mixed_in_mlp",
]


@pytest.mark.parametrize(
    ("measure", "habit"),
    [(measure, habit) for measure in FALLBACKS for habit in EFFECTS]
    + [("token_chunks", "dropout"), ("token_chunks", "buffer_data_written_in_forward")],
)
def test_a_habit_that_begins_later_gets_the_right_result(torch_device, measure, habit):
    program = Program(0, {habit: 2}, "momentum")
    assert first_difference(program.run(torch_device, (measure,)), program.run(torch_device), 1e-10) == ""


@pytest.mark.parametrize("measure", FALLBACKS)
def test_local_containers_are_no_effect_and_the_warning_names_the_line_of_one(torch_device, measure):
    def pure(_, inner):
        parts, named = [], {}
        parts.append(inner.sin())
        named["all"] = parts[0] / inner.shape[-1]
        return named["all"]

    def keep(_, inner):
        kept.append(inner)
        return inner

    (model, tokens), kept = build(torch_device), []
    with plan_for(model, **FALLBACKS[measure]).apply(model), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.blocks[0].mlp.extras = (pure,)
        gradients(model, tokens)
        model.blocks[0].mlp.extras = (keep,)
        with pytest.warns(UserWarning, match=rf"list.append \(.*calls.py:{keep.__code__.co_firstlineno + 1}\)"):
            gradients(model, tokens)
    assert [each.shape for each in kept] == [(4, 5, 24)]


@pytest.mark.parametrize("measure", FALLBACKS)
def test_a_weight_written_before_the_backward_pass_is_refused(torch_device, measure):
    model, tokens = build(torch_device)
    with plan_for(model, **FALLBACKS[measure]).apply(model):
        loss = model(tokens).sum()
        model.blocks[1].mlp.up.weight.data.mul_(2)
        with pytest.raises(Unsupported, match=r"script\.py:\d+: .*written to"):
            loss.backward()


def test_a_profiler_and_a_debugger_keep_running():
    model, tokens = build("cpu")
    with plan_for(model, tokens=MLPS).apply(model), cProfile.Profile():
        before = sys.gettrace(), sys.getprofile()
        model(tokens)
        assert (sys.gettrace(), sys.getprofile()) == before


@pytest.fixture
def offloads(monkeypatch):
    """Counts the offloads of a step. Plans that earlier tests have not removed are forgotten."""
    sent, send = [], _Trip.__init__
    monkeypatch.setattr(_Trip, "__init__", lambda *arguments: sent.append(1) or send(*arguments))
    monkeypatch.setattr(stance, "_owners", weakref.WeakKeyDictionary())

    def count(*arguments):
        sent.clear()
        return gradients(*arguments), len(sent)

    return count


def offloading(model):
    sections = [{"module": name, "recompute": [], "offload": ["tanh#0"]} for name in BLOCKS]
    return memplan.Plan(plan_for(model).to_dict() | {"segments": sections, "inputs": {"M": {}}})


def compile_layers(model, **options):
    for block in model.blocks:
        block.compile(**options)


COMPILATIONS = {
    "wrapper": torch.compile,
    "whole graph": lambda model, **options: torch.compile(model, fullgraph=True, **options),
    "method": lambda model, **options: model.compile(**options),
    "layers": compile_layers,
}


@pytest.mark.parametrize("first", ["compile", "plan"])
@pytest.mark.parametrize("how", COMPILATIONS)
def test_a_compiled_model_runs_eagerly_under_its_plan(torch_device, offloads, how, first):
    model, tokens = build(torch_device)
    expected, plan = gradients(model, tokens), offloading(model)
    call = COMPILATIONS[how](model, backend="aot_eager") if first == "compile" else None
    with (
        plan.apply(model if call is None else call),
        pytest.warns(UserWarning, match="torch.compile is ignored") as heard,
    ):
        call = call if first == "compile" else COMPILATIONS[how](model, backend="eager")
        for _ in range(2):
            assert_same(offloads(model, tokens, call), (expected, 3))
    assert sum("memplan:" in str(each.message) for each in heard) == 1


def test_compilation_starts_once_the_plan_is_removed(offloads):
    model, graphs = nn.Sequential(nn.Linear(4, 4)), []
    compiled = torch.compile(lambda x: model(x).sin(), backend=lambda graph, _: graphs.append(graph) or graph)
    with plan_for(model).apply(model), pytest.warns(UserWarning, match="torch.compile is ignored"):
        compiled(torch.ones(4))
    assert not graphs
    compiled(torch.ones(4))
    assert graphs


def test_a_direct_call_of_forward_is_right_and_warned_of(torch_device, offloads):
    model, tokens = build(torch_device)
    expected = gradients(model, tokens)
    with offloading(model).apply(model), pytest.warns(UserWarning, match="called by itself"):
        assert_same(offloads(model, tokens, model.forward)[0], expected)


def test_a_copy_trains_with_no_plan_and_is_warned_of(torch_device, offloads):
    model, tokens = build(torch_device)
    expected = gradients(model, tokens)
    with offloading(model).apply(model), pytest.warns(UserWarning, match="copy of a planned model"):
        assert_same(offloads(copy.deepcopy(model), tokens), (expected, 0))


def test_a_plan_with_no_measure_adds_nothing_to_the_calls_of_layers(torch_device):
    model, _ = build(torch_device)
    plain = nn.Module.__call__
    with plan_for(model).apply(model):
        assert nn.Module.__call__ is plain
        assert all(layer._compiled_call_impl is None for layer in model.blocks.modules())


def test_a_replaced_layer_takes_over_its_measures(torch_device, offloads):
    model, tokens = build(torch_device)
    expected = gradients(model, tokens)
    with offloading(model).apply(model), pytest.warns(UserWarning, match="have changed since"):
        model.blocks[1] = copy.deepcopy(model.blocks[1])
        assert_same(offloads(model, tokens), (expected, 3))


def test_a_traced_plan_survives_compilation_in_the_script(memplan_cli, write_script):
    """`trace --plan` attaches the executor to the script as `run` does."""
    script = write_script("""
        model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(4))).cuda()
        for step in range(3):
            if step == 1 and sys.argv[1] == "method":
                model.compile()
            call = torch.compile(model) if sys.argv[1] == "wrapper" else model
            call(torch.randn(8192, 64, device="cuda")).sum().backward()
    """)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(4)))
    sections = [{"module": f"M.{number}", "recompute": ["addmm#0", "gelu#0"], "offload": []} for number in range(4)]
    memplan.Plan(plan_for(model).to_dict() | {"segments": sections}).save("plan.json")
    peaks = {
        how: memplan_cli("trace", "--plan", "plan.json", script, how).report["peak_allocated"]
        for how in ("none", "method", "wrapper")
    }
    assert peaks["method"] == peaks["wrapper"] == peaks["none"] < 256 << 20
