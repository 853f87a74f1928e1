"""--whole-run, the share of a run that a trace sees, and the out-of-memory errors that a script can catch."""

import contextlib
import itertools
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
from memplan._native import _core

MODEL = """
import random
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(3000, 256), nn.Linear(256, 3000)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(256, 900), nn.GELU(), nn.Linear(900, 256)) for _ in range(2))
    def forward(self, tokens, mask=None):
        x = self.embed(tokens)
        if mask is not None and not mask.all():
            x = x * mask[:, None]
        for layer in self.layers:
            x = x + self.run(layer, x)
        logits = self.head(x)
        return {"loss": F.cross_entropy(logits, tokens), "logits": logits}
    def run(self, layer, x):
        return layer(x)
model = Net().cuda()
optimizer = torch.optim.AdamW(model.parameters())
lengths = random.Random(0)
def batch():
    return torch.randint(3000, (lengths.choice((500, 700, 1100)),)).cuda()
def update():
    optimizer.step()
    optimizer.zero_grad()
"""
LOOPS = {
    "plain": """
for step in range(150):
    model(batch())["loss"].backward()
    update()
""",
    "own loss, clipping, and an evaluation": """
for step in range(40):
    tokens = batch()
    output = model(tokens)
    (output["loss"] + output["logits"].float().square().mean()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    update()
    if step % 10 == 9:
        with torch.no_grad():
            gathered = torch.cat([model(batch())["logits"] for _ in range(6)])
""",
    "accumulation, cleared after the forward pass": """
for step in range(90):
    loss = model(batch())["loss"] / 3
    if step % 3 == 0:
        optimizer.zero_grad()
    loss.backward()
    if step % 3 == 2:
        optimizer.step()
""",
    "autocast and a scaler": """
scaler = torch.GradScaler()
for step in range(30):
    with torch.autocast("cuda"):
        loss = model(batch())["loss"]
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
with torch.autocast("cuda"), torch.inference_mode():
    losses = [model(batch())["loss"] for _ in range(12)]
""",
    "checkpointing": """
from torch.utils.checkpoint import checkpoint
Net.run = lambda self, layer, x: checkpoint(layer, x, use_reentrant=layer is self.layers[0])
for step in range(30):
    model(batch())["loss"].backward()
    update()
""",
    "a mask that is read": """
for step in range(40):
    tokens = batch()
    model(tokens, (torch.arange(len(tokens)) >= step % 2).cuda())["loss"].backward()
    update()
""",
    "an attribute and a variable that change": """
widen = 1
Net.run = lambda self, layer, x: layer(x.repeat(widen * self.more, 1))[: len(x)]
model.more = 1
for step in range(60):
    model.more, widen = 1 + (step == 33), 1 + 2 * (step == 47)
    model(batch())["loss"].backward()
    update()
""",
    "layers that freeze": """
for step in range(50):
    model.embed.requires_grad_(step > 25)
    model(batch())["loss"].backward()
    update()
""",
}
UNREPEATABLE = {
    "random layers": """
random.seed(0)
Net.run = lambda self, layer, x: layer(x) if random.random() < 0.5 else 0
for step in range(20):
    model(batch())["loss"].backward()
    update()
""",
    "two passes in one loss": """
for step in range(20):
    (model(batch())["loss"] + model(batch())["loss"]).backward()
    update()
""",
    "a late penalty on the weights": """
for step in range(30):
    (model(batch())["loss"] + (model.head.weight.square().sum() if step == 25 else 0)).backward()
    update()
""",
    "a late second backward pass": """
for step in range(30):
    loss = model(batch())["loss"]
    if step == 25:
        loss.backward(retain_graph=True)
    loss.backward()
    update()
""",
    "a late gradient by hand": """
for step in range(30):
    loss = model(batch())["loss"]
    torch.autograd.grad(loss, model.head.weight) if step == 25 else loss.backward()
    update()
""",
    "state that only the check finds": """
os.environ["WIDEN"] = "1"
Net.run = lambda self, layer, x: layer(x.repeat(int(os.getenv("WIDEN")), 1))[: len(x)]
for step in range(120):
    os.environ["WIDEN"] = str(1 + (step > 50))
    model(batch())["loss"].backward()
    update()
""",
}


def requests_in(path):
    """Each request, and between two of them the frees in any order."""
    numbers, events = {}, []
    for sign, allocation, size, *_ in _core.Trace.decode(path.read_bytes()).device_events():
        events.append((sign, numbers.setdefault(allocation, len(numbers)), size))
    return [sorted(run) for _, run in itertools.groupby(events, key=lambda event: event[0])]


@pytest.mark.parametrize("loop", LOOPS | UNREPEATABLE)
def test_a_whole_run_makes_the_requests_of_a_full_trace(trace, tmp_path, loop):
    source = MODEL + (LOOPS | UNREPEATABLE)[loop]
    trace(source, "--steps", "all", "--save-trace", "full")
    whole = trace(source, "--whole-run", "--save-trace", "whole")
    assert requests_in(tmp_path / "whole") == requests_in(tmp_path / "full")
    assert whole.assumes("had the shapes and state of an earlier one") == (loop in LOOPS)


LATE_EVALUATION = """
model = nn.Sequential(nn.Embedding(50000, 256), nn.Linear(256, 50000)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
batch = lambda: torch.randint(50000, (4096,), device="cuda")
for epoch in range(2):
    for _ in range(250):
        F.cross_entropy(model(batch()), batch()).backward()
        optimizer.step()
        optimizer.zero_grad()
with torch.no_grad():
    logits = torch.cat([model(batch()) for _ in range(40)])
torch.save({name: each.half() for name, each in model.state_dict().items()}, "model.pt")
"""


def test_a_default_trace_says_what_it_did_not_reach(trace):
    found = trace(LATE_EVALUATION, gpu="l4")
    assert "over 10 of 500 steps. Not reached: the later steps, and any evaluation or saving" in found.stdout
    assert (found.report["total_steps"], found.report["not_reached"]) == (500, ["training", "evaluation", "saving"])


def test_following_a_run_keeps_none_of_its_tensors_alive(trace):
    source = f"""{MODEL}
def train():
    held = []
    for _ in range(6):
        output = model(torch.zeros(500, dtype=torch.long).cuda())
        output["loss"].backward()
        update()
        del output
        held.append(requested())
    assert len(set(held)) == 1 and held[0] - 3 * sum(each.nbytes for each in model.parameters()) == 65 * MIB
train()
"""
    assert trace(source, "--whole-run").report["steps"] == 6


def test_a_loop_of_unknown_length_has_no_total(trace):
    found = trace(MODEL + "while True:\n    model(batch())['loss'].backward()\n    update()")
    assert "over the first 10 steps. Not reached" in found.stdout
    assert found.report["total_steps"] is None


def test_a_whole_run_fails_in_a_late_evaluation(trace):
    report = trace(LATE_EVALUATION, "--whole-run", gpu="l4", status=1).report
    phases = {phase["name"]: phase for phase in report["phases"]}
    assert list(phases) == ["setup", "training", "evaluation", "saving"]
    assert phases["training"]["reserved"] < report["limit"] < phases["evaluation"]["allocated"]
    assert (phases["evaluation"]["step"], report["steps"], report["not_reached"]) == (500, 500, [])


def test_copies_to_the_host_are_counted_and_take_no_memory(trace):
    source = """
    import resource
    gathered = None
    for _ in range(20):
        logits = torch.empty(1 << 30, device="cuda").cpu()
        gathered = logits if gathered is None else torch.cat([gathered, logits])
    assert gathered.numpy().shape == (20 << 30,)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
    """
    assert trace(source, "--whole-run").report["peak_host"] == pytest.approx(160 << 30, rel=1e-3)


def test_a_long_run_is_kept_as_an_excerpt_with_exact_peaks(trace, memplan_cli, tmp_path):
    source = (
        MODEL
        + """
kept = []
for step in range(1700):
    tokens = batch() if step != 1234 else torch.randint(3000, (9000,)).cuda()
    for _ in range(300):
        torch.empty(7, device="cuda")
    model(tokens)["loss"].backward()
    update()
    kept.append(torch.empty(20000, device="cuda"))
"""
    )
    full = trace(source, "--steps", "all", "--budget", "580MiB", status=1).report
    whole = trace(source, "--whole-run", "--budget", "580MiB", "--save-trace", "whole", status=1)
    assert whole.assumes("The trace keeps only")
    for field in ("peak_allocated", "peak_reserved", "phases", "steps", "retries"):
        assert whole.report[field] == full[field]
    assert whole.report["failure"] | {"line": ""} == full["failure"] | {"line": ""}
    assert whole.report["failure"]["step"] == whole.report["phases"][1]["step"] == 1235
    assert whole.report["growth"]["bytes_per_step"] == pytest.approx(80_000, rel=0.01)
    # The steps that were left out might fragment memory in another way under another limit.
    assert memplan_cli("replay", "whole", "--gpu", "l4", status=3).report["verdict"] == "too_close"


SHRINKING = """
from accelerate.utils import find_executable_batch_size
model = nn.Sequential(nn.Linear(512, 8192), nn.ReLU(), nn.Linear(8192, 512)).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
@find_executable_batch_size(starting_batch_size=40000)
def train(size):
    print("trying", size)
    for _ in range(4):
        model(torch.empty(size, 512, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
train()
"""


def test_a_script_that_catches_the_error_takes_its_real_path(trace):
    found = trace(SHRINKING, "--budget", "2GiB")
    sizes = re.findall(r"trying (\d+)", found.stdout)
    assert len(sizes) - 1 == found.report["caught_out_of_memory"] > 1
    assert "that the script caught" in found.stdout
    assert not found.assumes("cuDNN workspaces")
    # The size that it ends at is the first that fits.
    for size, status in ((sizes[-1], 0), (sizes[-2], 1)):
        plain = re.sub(r"@find.*\n", "", SHRINKING).replace("train()", f"train({size})")
        trace(plain, "--budget", "2GiB", status=status)


@pytest.mark.parametrize("handler", ["continue", "break", "sys.exit(1)", "print('failed'); raise"])
def test_a_handler_that_does_not_help_is_no_fit(trace, handler):
    source = f"""{MODEL}
for step in range(10**9):
    try:
        model(torch.zeros(10**6, dtype=torch.long, device="cuda"))["loss"].backward()
    except torch.OutOfMemoryError:
        {handler}
    update()
"""
    found = trace(source, "--budget", "1GiB", "--steps", "2", status=1)
    assert found.report["failure"]["step"] == 1
    assert found.assumes("does not get past this failure") == ("raise" not in handler)


@pytest.mark.parametrize(
    ("before", "is_read"),
    [("torch.cuda.is_available()", True), ("torch.cuda.get_device_name()", False), ("torch.ones(1).cuda()", False)],
)
def test_the_allocator_s_variable_is_read_when_cuda_starts(trace, before, is_read):
    found = trace(f"""
        {before}
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        torch.ones(MIB, device="cuda")
    """)
    assert found.report["allocator"] == "expandable_segments:True" * is_read
    assert found.assumes("so torch ignores it") != is_read


def test_early_rejection_fails_where_emptying_the_cache_would_help(trace):
    source = "for size in (12_000, 14_000):\n    torch.empty(size * MIB, dtype=torch.uint8, device='cuda')"
    assert trace(source, gpu="l4").report["retries"] == 1
    assert trace(source, "--allocator", "throw_on_cudamalloc_oom:True", gpu="l4", status=1).report["retries"] == 0
    capped = "throw_on_cudamalloc_oom:True,per_process_memory_fraction:0.9"
    assert trace(source, "--allocator", capped, gpu="l4").report["retries"] == 1


def test_a_terminal_shows_a_bar_and_is_left_as_it_was(write_script):
    script = write_script(
        f"{MODEL}\nimport time\nfor _ in range(3):\n    model(batch())['loss'].backward(); update(); time.sleep(1)"
    )
    terminal, its_end = pty.openpty()
    command = [sys.executable, "-m", "memplan", "trace", "--gpu", "h100", "--steps", "3", script]
    shown = b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=its_end, env=os.environ | {"TERM": "xterm"}):
        os.close(its_end)
        with contextlib.suppress(OSError):
            while text := os.read(terminal, 4096):
                shown += text
    assert "2 of 3 steps done" in shown.decode() and "━" in shown.decode()
    assert re.findall(rb"\x1b\[[\d;]*r", shown)[-1] == b"\x1b[r"


@pytest.mark.libraries
def test_a_recorded_run_fails_in_the_step_that_it_did_on_the_gpu(memplan_cli):
    root = Path(__file__).parents[2]
    truth = json.loads((root / "tests/data/whole_runs_peaks.json").read_text())["workloads"]["leaking_loop"]["starved"]
    options = ("--gpu", "h100", "--whole-run", "--budget", truth["cap"])
    report = memplan_cli("trace", *options, root / "bench/jobs/whole_runs.py", "leaking_loop", status=1).report
    assert (report["failure"]["step"], report["peak_reserved"]) == (truth["steps"] + 1, truth["peak_reserved"])
    assert report["growth"]


def test_the_quicker_walks_over_modules_give_what_torch_s_do(trace):
    trace(
        """
    import random
    draw = random.Random(0)
    class Stubborn(nn.Module):
        def train(self, mode=True):
            return super().train(False)
    def walk(module):
        return [(name, id(each)) for name, each in module.named_parameters(prefix="")]
    nn.Linear(1, 1).cuda()(torch.ones(1).cuda()).backward()
    for _ in range(200):
        made, weights = [None], [None, *(nn.Parameter() for _ in range(9))]
        for _ in range(8):
            made.append(module := draw.choice((nn.Module, nn.Module, Stubborn))())
            module.register_parameter("w", draw.choice(weights))
            for name in "abc"[: draw.randrange(4)]:
                module.add_module(name, draw.choice(made[:-1]))
        assert [(name, id(each)) for name, each in module.named_parameters()] == walk(module)
        assert list(map(id, module.parameters())) == [each for _, each in walk(module)]
        assert list(module.named_modules()) == list(module.named_modules(prefix=""))
        draw.choice(made[1:]).training = True
        assert not any(each.training for each in module.eval().modules())
        assert module.train().training != isinstance(module, Stubborn)
    """,
        "--whole-run",
    )


@pytest.mark.libraries
@pytest.mark.parametrize("batches_on_gpu", [None, 2])
def test_logits_that_trainer_gathers_take_no_memory(trace, batches_on_gpu):
    source = f"""
    import resource, transformers
    config = transformers.LlamaConfig(vocab_size=50000, hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    rows = [{{"input_ids": torch.arange(500 + n // 8), "labels": torch.arange(500 + n // 8)}} for n in range(48)]
    arguments = transformers.TrainingArguments("out", eval_accumulation_steps={batches_on_gpu}, report_to=[])
    metrics = lambda found: {{"size": found.predictions.size}}
    trainer = transformers.Trainer(transformers.LlamaForCausalLM(config), arguments, compute_metrics=metrics)
    assert trainer.evaluate(rows)["eval_size"] == 48 * 505 * 50000
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
    """
    assert trace(source, "--whole-run").report["peak_host"] > 4 * 48 * 505 * 50000
