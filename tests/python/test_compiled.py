"""The real compiler runs on the virtual device, and CUDA graphs keep their pools."""

import importlib.util
import json
import os
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
CAN_COMPILE = bool(torch.version.cuda and importlib.util.find_spec("triton"))
compiles = pytest.mark.skipif(not CAN_COMPILE, reason="this torch cannot compile for a GPU")

# Eagerly it keeps four tensors of 64 MiB for the backward pass. Compiled, it keeps one.
MODEL = """
    class Gate(nn.Module):
        def forward(self, x):
            return x.sin().cos().sin().exp()
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(1024, 1024), Gate(), nn.Linear(1024, 8)])
        def forward(self, x):
            for layer in self.layers:
                x = layer(x)
            return x.sum()
    model, x = Model().cuda(), torch.randn(16384, 1024, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
"""
TRAINING = (
    MODEL
    + """
    compiled = torch.compile(model)
    for _ in range(2):
        compiled(x).backward()
        optimizer.step()
    from torch._dynamo.utils import counters
    print("hits", counters["aot_autograd"]["autograd_cache_hit"], "breaks", len(counters["graph_break"]))
"""
)


@compiles
def test_a_compiled_model_keeps_its_names_and_is_cached_apart_from_the_user_s(memplan_cli, write_script, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("inductor").absolute()))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("triton").absolute()))
    script = write_script(TRAINING)
    cold, warm, eager = (memplan_cli("trace", "--gpu", "h100", *more, script) for more in ((), (), ["--eager"]))
    assert "hits 0 breaks 0" in cold.stdout and "hits 1 breaks 0" in warm.stdout
    assert not list(Path().iterdir()) and not cold.report["files"]
    for key in ("peak_allocated", "peak_reserved", "largest", "peak"):
        assert cold.report[key] == warm.report[key]
    assert cold.report["peak_allocated"] < eager.report["peak_allocated"] - (64 << 20)
    line = 1 + script.read_text().splitlines().index("        return x.sin().cos().sin().exp()")
    gated = [each for each in cold.report["largest"] if each["module"] == "Model.layers.1"]
    assert gated and all(each["line"] == f"{script}:{line}" and each["op"].startswith("aten::") for each in gated)
    assert ("Model.layers.0", "activations") in [(each["module"], each["category"]) for each in cold.report["largest"]]
    assert (
        "eager figure" not in cold.stdout and "--eager was given" in eager.stdout.partition("FITS")[2].splitlines()[0]
    )


@pytest.mark.skipif(CAN_COMPILE, reason="this torch can compile for a GPU")
def test_where_the_compiler_cannot_run_the_headline_says_so(trace):
    outcome = trace(TRAINING)
    assert "That is the eager figure" in outcome.stdout.partition("FITS")[2].splitlines()[0]
    assert outcome.report["eager_because"] in ("this is a CPU build of torch", "Triton is not installed")


@compiles
def test_masks_lengths_and_counters_keep_their_values(trace):
    trace("""
        calls = torch.zeros((), dtype=torch.long).cuda()
        @torch.compile(dynamic=True)
        def measure(tokens, weights):
            calls.add_(1)
            return tokens != 0, (tokens != 0).sum(1), weights[tokens].sum()
        for length in (4, 6):
            tokens = (torch.arange(length) < torch.tensor([[2], [3]])).long().cuda()
            mask, lengths, _ = measure(tokens, torch.randn(5000, 64, device="cuda"))
            assert lengths.tolist() == [2, 3] and tokens[mask].shape == (5,)
        assert calls.item() == 2
    """)


@compiles
def test_attention_leaves_a_dynamic_length_dynamic(trace):
    trace("""
        from flash_attn import flash_attn_func
        @torch.compile(dynamic=True, fullgraph=True)
        def attend(x):
            return F.scaled_dot_product_attention(x, x, x, is_causal=True).sum() + flash_attn_func(x, x, x).sum()
        with torch._dynamo.config.patch(error_on_recompile=True):
            for length in (100, 300):
                attend(torch.randn(2, length, length // 50 + 4, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)).backward()
    """)


@compiles
def test_a_timing_that_decides_the_program_is_bounded(trace):
    source = """
        head = nn.Linear(1024, 50257, bias=False, device="cuda", dtype=torch.bfloat16)
        x = torch.randn(4096, 1024, device="cuda", dtype=torch.bfloat16)
        with torch.no_grad():
            torch.compile(lambda: head(x).sum())()
    """
    outcome = trace(source)
    assert outcome.assumes("with the others, the run reserves from") and "the other outcome" in outcome.stderr
    # The timing's own tensors are part of the peak, so the graph must not come from the cache.
    assert outcome.report["peak_allocated"] > 700 << 20
    assert not list(Path(os.environ["MEMPLAN_CACHE_DIR"]).rglob("fxgraph"))


def test_a_captured_step_allocates_in_its_pool_and_each_replay_is_a_step(trace):
    source = f"""{MODEL}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        model(x).backward()
        optimizer.step()
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    # The backward pass ran on another thread, and its blocks are the graph's too.
    assert torch.cuda.memory_reserved() == held > 6 * 64 * MIB
    while sys.argv[1:]:
        graph.replay()
        assert torch.cuda.memory_reserved() == held
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held - 3 * 64 * MIB
    """
    assert trace(source, "--steps", 4, arguments=["replay"]).report["steps"] == 4
    assert trace(source).report["steps"] == 1


@compiles
def test_graph_trees_replay_and_branch(trace):
    outcome = trace("""
        first = torch.compile(lambda x: x.sin(), mode="reduce-overhead")
        seconds = [torch.compile(each, mode="reduce-overhead") for each in (lambda x: x.cos(), lambda x: x.exp())]
        x, reserved = torch.randn(16 * MIB, device="cuda"), []
        for step in range(8):
            torch.compiler.cudagraph_mark_step_begin()
            result = seconds[step // 4](first(x))
            reserved.append(torch.cuda.memory_reserved())
        assert reserved[2] == reserved[3] and reserved[6] == reserved[7] <= 5 * 64 * MIB, reserved
    """)
    assert outcome.assumes("Where CUDA graphs branch")


@compiles
@pytest.mark.libraries
@pytest.mark.parametrize(
    ("suite", "job"),
    [
        *(("stacks", job) for job in ("compiled_blocks_checkpointed", "compiled_flex_attention", "captured_step")),
        *(("compiled_held_out", job) for job in ("ddp_of_4", "torchao_adamw_8bit", "gpt2_odd_vocabulary")),
    ],
)
def test_a_recorded_job_has_its_real_peaks(memplan_cli, suite, job):
    real = json.loads((ROOT / f"tests/data/{suite}_peaks.json").read_text())["workloads"][job]["default"]
    report = memplan_cli("trace", "--gpu", "h100", ROOT / f"bench/jobs/{suite}.py", job).report
    assert report["peak_allocated"] == pytest.approx(real["peak_allocated"], rel=2e-3)
    assert report["peak_reserved"] == pytest.approx(real["peak_reserved"], rel=1e-2)


@compiles
@pytest.mark.libraries
@pytest.mark.parametrize(("command", "options"), [("estimate", ()), ("parallel", ("--gpus", 2, "--shard", 2))])
def test_a_config_can_be_compiled(memplan_cli, command, options):
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": 512,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    Path("config.json").write_text(json.dumps(config))
    arguments = (command, "--gpu", "h100", "--batch", 4, "--seq", 2048, *options, "config.json")
    reports = [memplan_cli(*arguments, *more).report for more in ((), ["--compile"])]
    eager, compiled = (each.get("layouts", [each])[0]["peak_reserved"] for each in reports)
    assert compiled < eager
