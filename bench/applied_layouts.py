"""Finds layouts with no GPU, then trains one rank of each on a GPU, over PyTorch's fake process group.

python bench/applied_layouts.py plan FOLDER
python bench/applied_layouts.py run FOLDER
"""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from fresh_processes import fresh_processes
from sharded_accuracy import join

CONFIG = str(Path(__file__).with_name("configs") / "llama_8b.json")
LENGTH = 2048
# The degrees (dp, shard, tp, pp), and the budget in GiB.
CASES = [((1, 8, 1, 1), 18), ((2, 4, 2, 1), 14), ((1, 2, 1, 4), 20), ((2, 1, 2, 4), 14), ((1, 4, 1, 1), 10)]


def plan(folder: Path) -> None:
    for index, ((dp, shard, tp, pp), budget) in enumerate(CASES):
        options = {"dp": dp, "shard": shard, "tp": tp, "pp": pp, "gpus": dp * shard * tp * pp, "gpu": "h100"}
        options |= {"batch": 32, "seq": LENGTH, "budget": f"{budget}GiB", "json": folder / f"{index}.json"}
        flags = [f"--{name}={value}" for name, value in options.items()]
        subprocess.run([sys.executable, "-m", "memplan", "parallel", *flags, CONFIG], check=True)


def train(path: Path, stage: int, budget: int) -> str:
    import memplan
    import torch
    from memplan._tracing.configs import read_config
    from memplan._worker.adapters.transformers import build_model

    layout = memplan.Layouts.load(path)[0]
    world = layout.dp * layout.shard * layout.tp * layout.pp
    join(world, stage * world // layout.pp)
    torch.cuda.set_per_process_memory_fraction((budget << 30) / torch.cuda.mem_get_info()[1])
    sharded = layout.apply(build_model(read_config(CONFIG), LENGTH, "meta"))
    optimizer = torch.optim.AdamW(sharded.parameter_groups())
    tokens = torch.ones(sharded.rows, LENGTH, dtype=torch.long)
    for _ in range(3):
        sharded.step(tokens, tokens)
        optimizer.step()
    error = layout.stages[stage]["peak_reserved"] / torch.cuda.max_memory_reserved() - 1
    return f"{layout}, stage {stage}: reserved {error:+.2%}"


def run(folder: Path) -> None:
    with fresh_processes(3, "torch.distributed.fsdp", "torch.distributed.pipelining") as pool:
        runs = [
            pool.submit(train, folder / f"{index}.json", stage, budget)
            for index, (degrees, budget) in enumerate(CASES)
            for stage in sorted({0, degrees[3] - 1})
        ]
        for each in runs:
            print(each.exception() or each.result(), flush=True)


if __name__ == "__main__":
    {"plan": plan, "run": run}[sys.argv[1]](Path(sys.argv[2]))
