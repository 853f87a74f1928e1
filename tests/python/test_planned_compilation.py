"""A plan compiles layers and losses itself, or keeps the script's own compiled graphs."""

import random
import re

import memplan
import pytest
import torch
import torch.nn.functional as F
from generated.measures import pieces_left_eager
from memplan import BadInput, Plan
from memplan._executor.compiled import loss, pieces
from memplan._torch.compiler import COMPILED_GRAPH
from planned import Model, assert_same, plan_for, train
from torch import fx

BLOCKS = [f"M.blocks.{number}" for number in range(3)]
UNARY = [torch.tanh, F.silu, lambda x: x * 2, lambda x: x.t()]
BINARY = [torch.add, torch.mul, torch.matmul, F.linear]
WRITES = [lambda x: x.mul_(0.5), lambda x: F.relu(x, inplace=True), lambda x: F.silu(x, True), lambda x: x.t().add_(1)]


@pytest.mark.parametrize("seed", range(60))
def test_a_graph_that_is_cut_into_pieces_gives_the_same(seed):
    def program(x, y):
        rng, values = random.Random(seed), [x.clone(), y.clone()]
        for _ in range(20):
            ops, count = rng.choices([(UNARY, 1), (BINARY, 2), (WRITES, 1)], [5, 4, 1])[0]
            values.append(rng.choice(ops)(*rng.choices(values[-5:], k=count)))
        return values[::3]

    inputs = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(seed)) / 4
    with pieces_left_eager():
        assert_same(pieces.fuse_between_products(fx.symbolic_trace(program), None)(*inputs), program(*inputs))


def test_pointwise_ops_meet_in_one_piece_across_products():
    def gated(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    groups = [[node.name for node in each] for each in pieces.stretches(fx.symbolic_trace(gated).graph)]
    assert [each for each in groups if len(each) > 1] == [["silu", "mul"]]


def compiling(model, *arguments, **options):
    fields = plan_for(model, *arguments, loss_rows=16, **options).to_dict()
    return Plan(fields | {"compiled": [*BLOCKS, "M.head"], "functions": [COMPILED_GRAPH]})


def trained(device, plan_of, steps=2):
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.SGD(model.parameters())
    applied = plan_of and plan_of(model).apply(model, optimizer)
    results = train(model, optimizer, steps)
    results["weights"] = {name: each.cpu() for name, each in results["weights"].items()}
    if applied:
        applied.remove()
    return results


def everything_again(model):
    fields = compiling(model, 0, [("host", "host", "host", "gpu")], update_in_backward=True).to_dict()
    ops = [f"{op}#{number}" for op in ("CompiledFunction", "addmm", "mm", "bmm") for number in range(12)]
    return Plan(fields | {"segments": [{"module": name, "recompute": ops, "offload": []} for name in BLOCKS]})


def test_compiled_layers_train_as_eager_ones_and_recompute_exactly(torch_device, monkeypatch):
    """On a CPU, AOTAutograd alone stands for Inductor, which would take minutes there."""
    runs = []

    def counting(graph, _):
        from functorch.compile import make_boxed_func

        return make_boxed_func(lambda *args: runs.append(1) or graph(*args))

    if torch_device.type == "cpu":
        from torch._dynamo.backends.common import aot_autograd

        monkeypatch.setattr(pieces, "_compiled", {})
        monkeypatch.setattr(pieces, "compile_piece", lambda piece: torch.compile(piece, backend=aot_autograd(fw_compiler=counting)))  # fmt: skip
        monkeypatch.setattr(loss, "_compiled", lambda: loss._tile)
    torch.compiler.reset()
    compiled = trained(torch_device, compiling)
    once = len(runs)
    assert_same(compiled, trained(torch_device, None), 1e-4)
    assert_same(trained(torch_device, everything_again), compiled)
    assert torch_device.type == "cuda" or len(runs) - once > once > 0


def test_a_layer_with_a_hook_is_not_compiled():
    model, seen = Model(), []
    with pieces_left_eager(), compiling(model).apply(model):
        for block in model.blocks:
            block.up.register_forward_hook(lambda *_: seen.append(1))
        with pytest.warns(UserWarning, match="has a hook, so the plan does not compile it"):
            model(torch.zeros(2, 5, dtype=torch.long))
    assert len(seen) == 3


def test_compiling_cannot_be_exact():
    model = Model()
    with pytest.raises(BadInput, match="cannot be exact"):
        memplan.plan(model, torch.optim.SGD(model.parameters()), print, gpu="h100", exact=True, compile=True)


SCRIPT = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(1024, 1024, bias=False) for _ in range(3))
    def forward(self, x):
        normed = (x.float() * x.float().pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))

model = nn.Sequential(nn.Embedding(4096, 1024), *(Block() for _ in range(6)), nn.Linear(1024, 4096)).to("cuda", torch.bfloat16)
for block in model[1:-1] if sys.argv[1] == "compiled" else ():
    block.compile()
optimizer = torch.optim.SGD(model.parameters())
for step in range(2):
    tokens = torch.randint(4096, (32768,), device="cuda")
    F.cross_entropy(model(tokens).float(), tokens).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_planner_compiles_when_it_may_and_says_what_that_would_gain_when_not(memplan_cli, write_script):
    script, plans = write_script(SCRIPT), {}
    for name, options in (("eager", []), ("compiled", ["--compile"])):
        outcome = memplan_cli("plan", "--gpu", "h100", "--budget", "1800MiB", "-o", name, *options, script, "eager")
        assert ("With --compile" in outcome.stdout) == (name == "eager")
        assert "ruled out" not in outcome.stdout
        plans[name] = Plan.load(name).to_dict()
    assert (len(plans["eager"]["compiled"]), len(plans["compiled"]["compiled"])) == (0, 7)
    assert any("CompiledFunction" in op for each in plans["compiled"]["segments"] for op in each["recompute"])
    assert plans["compiled"]["predicted"]["seconds_per_step"] < 0.8 * plans["eager"]["predicted"]["seconds_per_step"]


def test_a_script_that_compiles_is_planned_with_its_own_graphs(memplan_cli, write_script):
    script = write_script(SCRIPT)
    plain = memplan_cli("trace", "--gpu", "h100", script, "compiled").report
    budget = int(plain["peak_allocated"] * 0.8)
    planned = memplan_cli("plan", "--gpu", "h100", "--exact", "--budget", budget, "-o", "plan.json", script, "compiled")
    plan = Plan.load("plan.json").to_dict()
    assert plan["script_compiles"]
    assert plan["segments"]
    assert plan["unplanned"]["peak_reserved"] == plain["peak_reserved"]
    assert "ruled out" not in planned.stdout
    assert not planned.assumes("torch.compile is ignored")


WHOLE = """
import transformers
config = transformers.LlamaConfig(vocab_size=512, hidden_size=512, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=4, use_cache=False)
with torch.device("cuda"):
    model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())
def loss_of(tokens):
    return model(tokens, labels=tokens).loss
COMPILE
for step in range(2):
    loss_of(torch.randint(512, (1, 64), device="cuda")).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.libraries
@pytest.mark.parametrize(
    "way",
    [
        "model = torch.compile(model)",
        "model.compile()",
        "model.forward = torch.compile(model.forward)",
        "loss_of = torch.compile(loss_of)",
        "model(torch.randint(512, (1, 8), device='cuda')); loss_of = torch.compile(loss_of)",
    ],
)
def test_a_model_that_is_compiled_whole_is_left_as_it_is_if_it_fits(way, memplan_cli, write_script):
    script = write_script(WHOLE.replace("COMPILE", way))
    outcome = memplan_cli("plan", "--gpu", "h100", "-o", "plan.json", script)
    assert "The script needs no change" in outcome.stdout
    assert "ruled out" not in outcome.stdout
    predicted = Plan.load("plan.json").to_dict()["predicted"]
    assert memplan_cli("trace", "--plan", "plan.json", script).report["peak_allocated"] == predicted["peak_allocated"]


FLEX = """
from torch.nn.attention.flex_attention import flex_attention
attend, model = torch.compile(flex_attention), nn.Linear(64, 64).to("cuda", torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters())
for step in range(2):
    x = model(torch.randn(1, 8, 8192, 64, device="cuda", dtype=torch.bfloat16))
    attend(x, x, x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_leanest_plan_keeps_graphs_that_take_less_than_eager_code(memplan_cli, write_script):
    options = ("--gpu=h100", "--budget=20MiB", "-o", "plan.json", write_script(FLEX))
    refusal = memplan_cli("plan", *options, status=1, json_report=False).stdout
    # Eager, the scores alone take 2 GiB.
    assert int(re.search(r"The leanest needs .*?\((\d+) bytes", refusal)[1]) < 1 << 30


@pytest.mark.parametrize("copies", [1, 3], ids=["transposed", "expanded"])
def test_a_piece_takes_a_gradient_as_its_result_lies(copies):
    def layer(x, weight):
        turned = (x.transpose(1, 2).sin() * 2).expand(copies, 8, 4)
        return (turned.cos() + 1) @ weight + turned @ weight

    operands = [torch.randn(shape, requires_grad=True) for shape in ((1, 4, 8), (4, 4))]
    results = (each(*operands) for each in (torch.compile(layer, backend=pieces.fuse_between_products), layer))
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), operands) for each in results))
