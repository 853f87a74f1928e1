"""Holds the public surface of commit 3fa39c9: names, signatures, commands, flags and the fields of JSON files.

`tests/data/public_surface.json` was recorded from that build. Additions pass; a removal or a change fails.
To hold a later release's additions too, run this file once, in one process, with MEMPLAN_RECORD_SURFACE=1.
That only adds entries, and never changes one that is there.
"""

import ast
import dataclasses
import inspect
import json
import os
import sys
import types
from collections.abc import Sequence
from pathlib import Path

import memplan
import memplan.errors
import memplan.report
import memplan.runtime
import pytest
import torch
import torch.distributed as dist
import typer
from memplan._cli.main import app
from torch import nn

DATA = Path(__file__).parents[1] / "data"
FIXTURE = DATA / "public_surface.json"
SAVED = DATA / "format_1"
RECORDING = bool(os.environ.get("MEMPLAN_RECORD_SURFACE"))


def recorded(section):
    return json.loads(FIXTURE.read_text()).get(section, {})


def hold(section, found):
    """Fails unless everything that is recorded for the section is still in `found`."""
    if RECORDING:
        sections = json.loads(FIXTURE.read_text()) | {section: found | recorded(section)}
        FIXTURE.write_text(json.dumps(sections, indent=1, sort_keys=True) + "\n")
    assert recorded(section), f"nothing is recorded for {section}"
    broken = [
        f"{name}: was {then!r}, is {found.get(name, 'gone')!r}"
        for name, then in recorded(section).items()
        if not still_holds(then, found.get(name))
    ]
    assert not broken, "\n".join(broken)


def still_holds(then, now):
    if isinstance(then, str) and isinstance(now, str) and then.startswith("(") and now.startswith("("):
        return takes_the_same_calls(parameters_of(then), parameters_of(now))
    # A JSON field that was null when it was recorded only has to be there.
    return now is not None if then == "null" else then == now


def parameters_of(signature):
    """The name, kind and default of each parameter in a text such as "(a, *, b=1)"."""
    given = ast.parse(f"def f{signature}: pass").body[0].args
    positional = [(each.arg, "positional only") for each in given.posonlyargs]
    positional += [(each.arg, "positional") for each in given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    rows = [(*each, default and ast.unparse(default)) for each, default in zip(positional, defaults, strict=True)]
    rows += [("*", "positional", "()")] if given.vararg else []
    rows += [
        (each.arg, "keyword", default and ast.unparse(default))
        for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
    ]
    return rows + ([("**", "keyword", "{}")] if given.kwarg else [])


def takes_the_same_calls(then, now):
    """A new parameter needs a default, and must not move a positional one."""
    # pybind11 calls a parameter that has no name arg0. Giving it a name is an addition.
    if then and now and then[0][0] == "arg0":
        now = [("arg0", *now[0][1:]), *now[1:]]
    positional = [each for each in then if each[1] != "keyword"]
    return (
        now[: len(positional)] == positional
        and [each for each in now if each in then] == then
        and all(each[2] is not None for each in now if each not in then)
    )


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a, b=1, new=0, *, other=0, c=2)", True),
        ("(a, new=0, b=1, *, c=2)", False),
        ("(a, b=1, *, c=2, required)", False),
        ("(a, b=1, *, c=3)", False),
        ("(a, *, b=1, c=2)", False),
        ("(renamed, b=1, *, c=2)", False),
        ("(a, b=1)", False),
        ("attribute", False),
        (None, False),
    ],
)
def test_only_an_optional_addition_keeps_a_signature(now, holds):
    assert still_holds("(a, b=1, *, c=2)", now) == holds


# Python names

PROTOCOLS = {
    *("__enter__", "__exit__", "__getitem__", "__len__", "_repr_html_", "__cuda_array_interface__"),
    *("__dlpack__", "__dlpack_device__", "__dlpack_data_type__", "__dlpack_c_exchange_api__", "__tvm_ffi_env_stream__"),
}
PRIVATE_CONSTRUCTORS = {"AppliedPlan", "Estimates", "Layout", "Report", "Usage"}


def signature_of(function):
    """With no annotations. pybind11 gives a signature only as the first line of a docstring."""
    native = function.__init__ if isinstance(function, type) else function
    if inspect.isbuiltin(getattr(native, "__func__", native)):
        text = "(" + native.__doc__.splitlines()[0].partition("(")[2].rpartition(" -> ")[0]
        given = ast.parse(f"def f{text}: pass").body[0].args
        for each in ast.walk(given):
            if isinstance(each, ast.arg):
                each.annotation = None
        given.args = [each for each in given.args if each.arg != "self"]
        return f"({ast.unparse(given)})"
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def description(owner, name):
    value = getattr(owner, name)
    if isinstance(value, type):
        return "class" if name in PRIVATE_CONSTRUCTORS or issubclass(value, Exception) else signature_of(value)
    if inspect.isroutine(value):
        # Python calls these by position, so their parameters' names are not public.
        return "method" if name in ("__enter__", "__exit__", "__getitem__", "__len__") else signature_of(value)
    return list(value) if name == "VERDICTS" else "attribute"


def own_members(owner):
    """The public attributes that memplan defines, leaving out what a class inherits from another library."""
    kind = owner if isinstance(owner, type) else type(owner)
    names = {name for base in kind.__mro__ if base.__module__.startswith("memplan") for name in vars(base)}
    names |= set() if owner is kind else set(getattr(owner, "__dict__", ()))
    return {name for name in names if not name.startswith("_") or name in PROTOCOLS}


def describe(section, label, owner, names=None):
    """Recorded names are looked up one by one, so it does not matter how the owner provides them."""
    then = [key.rpartition(".")[2] for key in recorded(section) if key.rpartition(".")[0] == label]
    names = {*then, *(own_members(owner) if names is None else names)}
    return {f"{label}.{name}": description(owner, name) for name in names if hasattr(owner, name)}


def test_modules_and_classes():
    errors = [name for name in vars(memplan.errors) if not name.startswith("_")] if RECORDING else []
    exported = {
        memplan: [*memplan.__all__, "runtime"],
        memplan.errors: errors,
        memplan.report: ["Report", "VERDICTS"],
        memplan.runtime: memplan.runtime.__all__,
    }
    found, classes = {}, {}
    for module, names in exported.items():
        found |= describe("modules", module.__name__, module, names)
        found |= {f"{module.__name__} exports {name}": True for name in getattr(module, "__all__", ())}
    for path in [key for key in found if " " not in key]:
        module, _, name = path.rpartition(".")
        # Whether `profile` is a class or a function makes no difference to its callers.
        if isinstance(value := getattr(sys.modules[module], name), type) and name != "profile":
            classes[path] = value

    bases = classes | {each.__name__: each for each in (RuntimeError, ValueError, Sequence, torch.Tensor)}
    for path, kind in classes.items():
        found |= {
            f"{path} is a {name}": True for name, base in bases.items() if name != path and issubclass(kind, base)
        }
        if dataclasses.is_dataclass(kind):
            found |= {f"{path} has the field {field.name}": True for field in dataclasses.fields(kind)}
            found[f"{path} is frozen"] = kind.__dataclass_params__.frozen
        elif path.startswith("memplan.runtime.") or kind is memplan.MetaTensor:
            found |= describe("modules", path, kind)
    hold("modules", found)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_returned_objects(one_rank):
    model = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 64))
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        return model(torch.ones(2, 8, dtype=torch.long)).sum()

    report = memplan.trace(model, optimizer, step, gpu="h100", steps=2)
    plan = memplan.plan(model, optimizer, step, gpu="h100", steps=2)
    layouts = memplan.parallel(model, gpus=1, batch=2, seq=8, gpu="h100")
    with plan.apply(model, optimizer) as applied:
        objects = types.SimpleNamespace(Report=report, Estimates=report.estimates(), Plan=plan, AppliedPlan=applied)
    objects.profile = memplan.profile(model, optimizer)
    objects.Layouts, objects.Layout = layouts, layouts[0]
    objects.ShardedModel = layouts[0].apply(model, device="cpu")

    found = {}
    for label, each in vars(objects).items():
        found |= describe("objects", label, each)
        if label not in ("profile", "ShardedModel"):
            assert isinstance(each, getattr(memplan, label))
    hold("objects", found)
    assert memplan.Plan(plan.to_dict()).to_dict() == plan.to_dict()
    assert memplan.Layouts(layouts.to_dict()).to_dict() == layouts.to_dict()


@pytest.mark.libraries
def test_callbacks():
    import lightning
    import transformers

    found = describe("callbacks", "memplan", memplan, ["LightningCallback", "TrainerCallback"])
    for name, base in (("LightningCallback", lightning.Callback), ("TrainerCallback", transformers.TrainerCallback)):
        callback = getattr(memplan, name)()
        assert isinstance(callback, base)
        found |= describe("callbacks", name, callback)
    hold("callbacks", found)


# Commands


def describe_command(path, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    found = {
        f"{path} requires": " ".join(
            ["ARGUMENT" for each in arguments if each.required]
            + sorted(each.opts[0] for each in options if each.required)
        ),
        f"{path} takes options after its arguments": command.context_settings.get("allow_interspersed_args", True),
    }
    for index, each in enumerate(arguments, 1):
        found[f"{path} argument {index}"] = f"{'many' if each.nargs == -1 else 'one'}, default {each.default}"
    for each in options:
        kind = "flag" if each.is_flag else "many" if each.multiple else "one"
        found |= {f"{path} {flag}": f"{kind}, default {each.default}" for flag in (*each.opts, *each.secondary_opts)}
    for name, child in getattr(command, "commands", {}).items():
        found |= describe_command(f"{path} {name}", child)
    return found


def test_commands():
    hold("commands", describe_command("memplan", typer.main.get_command(app)))


# JSON files

JSON_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}


def fields_in(value, path=""):
    """Each path, such as `largest[].bytes`, with the type of what is there."""
    if path:
        yield path.removeprefix("."), JSON_TYPES.get(type(value), "null")
    if isinstance(value, dict):
        for key, each in value.items():
            yield from fields_in(each, f"{path}.{key}")
    elif isinstance(value, list):
        for each in value:
            yield from fields_in(each, f"{path}[]")


def hold_file(section, *documents):
    fields = [field for document in documents for field in fields_in(document)]
    hold(section, dict(fields) | {path: kind for path, kind in fields if kind != "null"})


def read(name):
    return json.loads(Path(name).read_text())


LEAKING = """
    model = nn.Linear(1024, 1024).cuda()
    optimizer, kept = torch.optim.AdamW(model.parameters()), []
    for _ in range(8):
        kept.append(model(torch.ones(8192, 1024, device="cuda")))
        kept[-1].square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_the_files_of_trace_replay_explain_and_diff(trace, memplan_cli):
    failing = trace(LEAKING, "--budget", "400MiB", "--save-trace", "run.trace", status=1).report
    hold_file("trace --json", failing)
    hold_file("replay --json", memplan_cli("replay", "--budget", "400MiB", "run.trace", status=1).report)
    hold_file("explain --json", memplan_cli("explain", "--budget", "400MiB", "run.trace", status=1).report)
    Path("error.txt").write_text(read(DATA / "snapshots/fragmented.json")["message"])
    hold_file("explain --json, of an error's text", memplan_cli("explain", "error.txt", status=1).report)
    Path("failing.json").write_text(json.dumps(failing))
    hold_file("diff --json", memplan_cli("diff", SAVED / "report.json", "failing.json", status=1).report)


def test_the_report_of_many_ranks(trace):
    source = """
        torch.distributed.init_process_group("nccl")
        torch.distributed.all_reduce(torch.ones(MIB, device="cuda"))
    """
    hold_file("trace --world-size --json", trace(source, "--world-size", 2, "--rank", 1).report)


# Within the budget below, it needs a chunked loss, token chunks and micro-batches.
TOO_BIG = """
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256))

        def forward(self, x):
            return x + self.mlp(x * x.softmax(1).repeat(1, 1, 16).sin().view(*x.shape, 16).sum(-1))

    model = nn.Sequential(nn.Embedding(8192, 256), Layer(), Layer(), nn.Linear(256, 8192)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.ones(16, 1024, dtype=torch.long, device="cuda")
        F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_the_files_of_plan(memplan_cli, write_script):
    options = ("--gpu", "h100", "--budget", "500MiB", "--micro-batches", "-o", "plan.json")
    hold_file("plan --json", memplan_cli("plan", *options, write_script(TOO_BIG)).report)
    # The saved plan has every kind of field for recomputation, offload and state, whatever the search chose here.
    memplan.Plan.load(SAVED / "plan.json").save("saved.json")
    hold_file("plan --output", read("plan.json"), read("saved.json"))


def test_the_cache_export(memplan_cli):
    memplan_cli("cache", "import", SAVED / "cache.json", json_report=False)
    memplan_cli("cache", "export", "cache.json", json_report=False)
    hold_file("cache export", read("cache.json"))


@pytest.fixture
def config():
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 512, "n_positions": 128}
    Path("config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    return "config.json"


@pytest.mark.libraries
def test_the_files_of_max_and_of_a_sweep(memplan_cli, config):
    options = ("--batch", 1, "--steps", 1, config)
    hold_file("max --json", memplan_cli("max", "seq", "--gpu", "h100", *options).report)
    hold_file("estimate --json, of a sweep", memplan_cli("estimate", "--gpu", "l4,h100", "--seq", 8, *options).report)


@pytest.mark.libraries
def test_the_files_of_parallel(memplan_cli, config):
    exports = ("--write-accelerate", "accelerate.json", "--write-deepspeed", "deepspeed.json")
    options = ("--gpu", "h100", "--gpus", 2, "--shard", 2, "--batch", 2, "--seq", 8, "--dtype", "bf16")
    hold_file("parallel --json", memplan_cli("parallel", *options, *exports, config).report)
    hold_file("parallel --write-accelerate", read("accelerate.json"))
    hold_file("parallel --write-deepspeed", read("deepspeed.json"))


def test_the_file_of_layouts():
    fields = read(SAVED / "layouts.json")
    memplan.Layouts(fields | {"nearest": fields["layouts"][0]}).save("layouts.json")
    hold_file("Layouts.save", read("layouts.json"))


@pytest.mark.gpu
def test_the_file_of_verify(memplan_cli):
    """Its entries in the fixture were written from the source of that commit, since recording them needs a GPU."""
    hold_file("verify --json", memplan_cli("verify", "--steps", 2, SAVED / "plan.json", SAVED / "train.py").report)
