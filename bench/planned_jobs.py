"""Plans jobs under budgets with no GPU, then runs the plans on one.

python bench/planned_jobs.py plan FOLDER [JOB...]
python bench/planned_jobs.py run FOLDER
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fresh_processes import fresh_processes

SCRIPT = Path(__file__).parent / "jobs/timed.py"
DATA = Path(__file__).parents[1] / "tests/data"
# Budgets, as shares of each job's unplanned allocated peak.
SHARES = {
    "llama_1b_bf16": (0.7, 0.3), "llama_1b_checkpointed": (0.6,), "llama_8b_lora": (0.6, 0.25),
    "mixtral_small": (0.7, 0.45), "gpt2_fp32": (0.7, 0.35), "gpt2_varying_length": (0.7, 0.4),
    "gpt2_eager_attention": (0.5,), "plain_gpt_autocast": (0.7, 0.4), "bert_fp16_scaler": (0.6,),
    "t5_small_fp32": (0.5,), "resnet50_fp32": (0.7, 0.35), "resnet18_channels_last": (0.75,),
    "vit_b16_autocast": (0.7, 0.4), "qwen3_bf16": (0.5,), "gemma2_bf16": (0.5,), "phi3_autocast": (0.6,),
    "opt_autocast": (0.6,), "bart_fp32": (0.5,), "swin_tiny_autocast": (0.5,), "convnext_tiny_autocast": (0.5,),
    "efficientnet_b0_fp32": (0.5,), "gpt_neox_fp32": (0.5,),
    # The planner's costs were not fitted to these.
    "deberta_autocast": (0.6,), "densenet121_autocast": (0.5,), "vgg16_fp32": (0.7,), "unet_autocast": (0.7,),
    "lstm_fp32": (0.8,),
}  # fmt: skip


def plan(folder: Path, jobs: list[str]) -> None:
    recorded = {}
    for name in ("peaks.json", "held_out_peaks.json"):
        recorded |= json.loads((DATA / name).read_text())["workloads"]

    def make(pair: tuple[str, float]) -> str:
        job, share = pair
        budget = int(share * recorded[job]["default"]["peak_allocated"])
        options = [
            "--gpu",
            "h100",
            "--budget",
            str(budget),
            "--steps",
            "all",
            "-o",
            str(folder / f"{job}-{share}.json"),
        ]
        done = subprocess.run(
            [sys.executable, "-m", "memplan", "plan", *options, str(SCRIPT), job],
            capture_output=True,
            text=True,
            check=False,
        )
        verdict = [line for line in done.stdout.splitlines() if line.startswith(("FITS", "No plan"))]
        return f"{job} {share}: {verdict[0] if verdict else done.stderr[-1500:]}"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for line in pool.map(make, [(job, share) for job in jobs or SHARES for share in SHARES[job]]):
            print(line, flush=True)


def run_one(path: Path) -> dict[str, Any]:
    from memplan._run import run_planned

    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            run_planned(path, [str(SCRIPT), path.stem.partition("-")[0]])
        return json.loads(output.getvalue().splitlines()[-1])
    except Exception as error:
        return {"error": repr(error)[:400]}


def run(folder: Path) -> None:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    errors: dict[str, list[float]] = {"peak_reserved": [], "seconds_per_step": []}
    paths = sorted(folder.glob("*.json"))
    with fresh_processes(1, "torchvision", "peft", "timm") as pool:
        for path, found in zip(paths, pool.map(run_one, paths), strict=True):
            predicted = json.loads(path.read_text())["predicted"]
            for key in errors if "error" not in found else ():
                errors[key].append(predicted[key] / found[key] - 1)
            print(
                f"{path.stem:32}",
                found.get("error") or "".join(f"{each[-1]:+9.2%}" for each in errors.values()),
                *(found.get(key, "") for key in errors),
                flush=True,
            )
    print(f"{len(errors['peak_reserved'])} of {len(paths)} ran")
    for key, found in errors.items():
        print(f"{key}: median error {statistics.median(map(abs, found)):.2%}, worst {max(map(abs, found)):.2%}")


if __name__ == "__main__":
    plan(Path(sys.argv[2]), sys.argv[3:]) if sys.argv[1] == "plan" else run(Path(sys.argv[2]))
