"""Plans jobs under budgets, then runs the plans on a GPU.

python bench/planned_jobs.py plan FOLDER GPU [JOB...]    needs no GPU
python bench/planned_jobs.py run FOLDER              also writes FOLDER/measured.jsonl
"""

from __future__ import annotations

import contextlib
import io
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier, Lock
from typing import Any

from fresh_processes import fresh_processes
from memplan._gpus.catalog import find_gpu

SCRIPT = Path(__file__).parent / "jobs/timed.py"
# Budgets in GiB: from a quarter to four fifths of each job's unplanned allocated peak.
EAGER = {
    "llama_1b_bf16": (13.7, 5.9), "llama_1b_checkpointed": (9.3,), "llama_8b_lora": (13.2, 5.5),
    "mixtral_small": (7.3, 4.7), "gpt2_fp32": (5.5, 2.7), "gpt2_varying_length": (8.5, 4.9),
    "gpt2_eager_attention": (5.5,), "plain_gpt_autocast": (6.0, 3.4), "bert_fp16_scaler": (4.2,),
    "t5_small_fp32": (3.1,), "resnet50_fp32": (3.8, 1.9), "resnet18_channels_last": (1.3,),
    "vit_b16_autocast": (3.8, 2.2), "qwen3_bf16": (2.0,), "gemma2_bf16": (1.4,), "phi3_autocast": (2.4,),
    "opt_autocast": (3.2,), "bart_fp32": (1.6,), "swin_tiny_autocast": (1.8,), "convnext_tiny_autocast": (1.6,),
    "efficientnet_b0_fp32": (2.1,), "gpt_neox_fp32": (1.5,), "deberta_autocast": (1.6,),
    "densenet121_autocast": (1.1,), "vgg16_fp32": (3.1,), "unet_autocast": (3.1,), "lstm_fp32": (2.9,),
    "olmo2_bf16": (7.8, 5.2), "qwen3_moe_bf16": (2.7,), "roberta_fp32": (4.3,), "bloom_autocast": (5.0,),
    "starcoder2_varying_length": (3.4,), "mistral_lora": (3.9, 2.6), "resnext50_autocast": (3.3,),
    "deit_small_fp32": (2.0,), "mobilenetv3_fp32": (3.3,), "mixer_autocast": (3.0,),
}  # fmt: skip
STACKS = {
    "compiled_gpt": (4.0,), "compiled_llama": (7.0, 4.0), "compiled_blocks_checkpointed": (7.5,),
    "compiled_varying": (4.0,), "compiled_half_activations": (6.0,), "compiled_resnet": (1.2,),
    "compiled_flex_attention": (1.55,), "torchao_float8": (5.5,), "qlora_llama_8b": (8.0,), "int8_lora": (2.4,),
    "adamw_8bit": (1.2,), "liger_llama": (3.8, 2.6), "muon_llama": (1.6,), "trl_sft_qlora": (2.0,), "trl_dpo": (2.0,),
    "trl_grpo": (1.8,), "diffusers_unet_lora": (3.4, 2.2), "llava_small": (3.6, 2.0),
}  # fmt: skip
BUDGETS = EAGER | STACKS
# The first budget of these is also planned in memplan's arena.
IN_THE_ARENA = ("llama_1b_bf16", "gpt2_varying_length", "resnet50_fp32", "mixtral_small", "liger_llama")
FIGURES = ("peak_reserved", "seconds_per_step")
# Starting a job takes longer than timing it, so this many start at once, within this share of the GPU.
WAVE, WAVE_SHARE = 17, 0.75
ROUNDS = 8
HOST_SECONDS = 0.2


def plan(folder: Path, gpu: str, jobs: list[str]) -> None:
    def make(case: tuple[str, float, str]) -> str:
        job, budget, kind = case
        name = f"{job}-{budget}{kind}"
        options = [f"--gpu={gpu}", f"--budget={budget}GiB", "--steps=all", "-o", str(folder / f"{name}.json")]
        options += ["--allocator=compacting"] * (kind == "-arena")
        command = [sys.executable, "-m", "memplan", "plan", *options, str(SCRIPT), job]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        (folder / f"{name}.txt").write_text(done.stdout + done.stderr)
        verdict = [line for line in done.stdout.splitlines() if line.startswith(("FITS", "No plan"))]
        return f"{name}: {verdict[0] if verdict else done.stderr[-1500:]}"

    cases = [(job, budget, "") for job in jobs or BUDGETS for budget in BUDGETS[job]]
    cases += [(job, BUDGETS[job][0], "-arena") for job in jobs or BUDGETS if job in IN_THE_ARENA]
    cases.sort(key=lambda case: case[0] not in STACKS)  # those take longest
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for line in pool.map(make, cases):
            print(line, flush=True)


def job_of(path: Path) -> str:
    return path.stem.partition("-")[0]


def run_one(path: Path, barrier: Barrier, turn: Lock) -> dict[str, Any]:
    sys.path.insert(0, str(SCRIPT.parent))
    import turns
    from memplan._executor.startup import run_planned

    # A plan allows for the memory that compiling takes, which a warm cache would save.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    # All jobs meet before each round, and after the last.
    meetings = [barrier] * (ROUNDS + 1)

    @contextlib.contextmanager
    def alone() -> Iterator[None]:
        meetings.pop().wait()
        with turn:
            yield
        if len(meetings) == 1:
            meetings.pop().wait()

    turns.alone, turns.rounds = alone, ROUNDS
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run_planned(path, [str(SCRIPT), job_of(path)])
        return json.loads(output.getvalue().splitlines()[-1])
    except Exception as error:
        return {"error": repr(error)[:400]}
    finally:
        while meetings:
            meetings.pop().wait()


def time_the_host(barrier: Barrier, turn: Lock) -> float:
    """Takes a turn in each round, and times launches as `memplan calibrate` does."""
    from memplan._worker.on_gpu.gpu_profile import microseconds_per_op

    microseconds_per_op(HOST_SECONDS)  # starts CUDA
    rounds = []
    for _ in range(ROUNDS):
        barrier.wait()
        with turn:
            rounds.append(microseconds_per_op(HOST_SECONDS))
    barrier.wait()
    return statistics.median(rounds)


def waves_of(plans: dict[Path, Any]) -> Iterator[list[Path]]:
    wave: list[Path] = []
    room = WAVE_SHARE * find_gpu(next(iter(plans.values()))["gpu"]).total_memory
    # A wave lasts as long as its slowest start, so the jobs on other stacks go together.
    for path in sorted(plans, key=lambda path: (job_of(path) not in STACKS, -plans[path]["predicted"]["host_bytes"])):
        if len(wave) == WAVE or sum(plans[each]["cap"] for each in [*wave, path]) > room:
            yield wave
            wave = []
        wave.append(path)
    yield wave


def measure(plans: dict[Path, Any]) -> Iterator[tuple[Path, dict[str, Any]]]:
    with multiprocessing.Manager() as manager, fresh_processes(WAVE + 1, "torchvision", "timm") as pool:
        for wave in waves_of(plans):
            signals = manager.Barrier(len(wave) + 1), manager.Lock()
            host = pool.submit(time_the_host, *signals)
            runs = [pool.submit(run_one, path, *signals) for path in wave]
            for path, each in zip(wave, runs, strict=True):
                yield path, each.result() | {"host_microseconds_per_op": round(host.result(), 1)}


def run(folder: Path) -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    plans = {path: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    errors: dict[Path, list[float]] = {}
    with (folder / "measured.jsonl").open("w") as log:
        for path, found in measure(plans):
            print(json.dumps({"plan": path.name} | found), file=log, flush=True)
            if "error" not in found:
                errors[path] = [plans[path]["predicted"][key] / found[key] - 1 for key in FIGURES if found[key]]
            print(f"{path.stem:32}", *(f"{each:+8.2%}" for each in errors.get(path, ())), *found.values(), flush=True)
    print(f"{len(errors)} of {len(plans)} ran")
    for name, jobs in (("all", BUDGETS), ("stacks", STACKS)):
        for i, key in enumerate(FIGURES):
            if sizes := [abs(found[i]) for path, found in errors.items() if job_of(path) in jobs and found[i:]]:
                print(f"{name}, {key}: median error {statistics.median(sizes):.2%}, worst {max(sizes):.2%}")


if __name__ == "__main__":
    plan(Path(sys.argv[2]), sys.argv[3], sys.argv[4:]) if sys.argv[1] == "plan" else run(Path(sys.argv[2]))
