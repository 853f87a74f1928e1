"""Holds the layout search's memory model against traces of the same layouts: python bench/layout_model.py

The model's constants were chosen on seeds 0 to 39. Report on others.
"""

from __future__ import annotations

import argparse
import random
import statistics
from pathlib import Path

from memplan._formats.job import UnsplitModel
from memplan._formats.layouts import LayoutData
from memplan._native import _core
from memplan._parallel.modelling import LayoutModel, factorings
from memplan._parallel.request import Choices, Request
from memplan._parallel.search import Search
from memplan._parallel.text import describe
from memplan._reports.scenarios import without_limit
from memplan._tracing.configs import read_config, tracer_for
from memplan._tracing.settings import parse_settings
from memplan._tracing.world import World
from msgspec.structs import replace

LLAMA = str(Path(__file__).with_name("configs") / "llama_8b.json")
GPUS = 8
SHAPES = {
    "wide": {"num_hidden_layers": 8},
    "tied": {"num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "deep": {"num_hidden_layers": 16, "vocab_size": 32000},
    "experts": {
        "model_type": "qwen3_moe",
        "architectures": [],
        "num_hidden_layers": 8,
        "hidden_size": 2048,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "vocab_size": 64000,
    },
}


def draw_layouts(draw: random.Random, count: int) -> tuple[Search, list[LayoutData]]:
    """The fastest layouts under random degrees, half of them with other choices fixed at random too."""
    shape, mixed = draw.choice(list(SHAPES)), draw.choice([None, None, None, "bfloat16"])
    lora, length = draw.choice([None, None, None, 16]), draw.choice([512, 2048, 8192, 32768])
    model = read_config(LLAMA, dtype=mixed and "fp32", mixed_precision=mixed, lora=None if shape == "experts" else lora)
    model = replace(model, config=model.config | SHAPES[shape])
    settings, batch = parse_settings("h100", draw.choice(["12GiB", "24GiB", "70GiB"]), None, 1), draw.choice([8, 64])

    def request(fixed: Choices) -> Request:
        return Request.parse(settings, World.parse(GPUS, GPUS, None, settings.gpu), batch, fixed, (None, None), mixed)

    unsplit = UnsplitModel(config=model, length=length, optimizer="adamw")
    search, layouts = Search(tracer_for(model, settings), unsplit, request(Choices()), print), []
    print(f"{shape}, {length} tokens, mixed {mixed}, LoRA {model.peft_config is not None}")
    others = [Choices(cp=2), Choices(sp=False), Choices(zero=3), Choices(interleave=1)]
    for degrees in draw.sample(all_degrees := list(factorings(GPUS)), len(all_degrees)):
        fixed = draw.choice([Choices(), draw.choice(others)])
        if not isinstance(found := LayoutModel(search.costs, unsplit, request(fixed)).best(degrees), str):
            layouts.append(found)
    return search, layouts[:count]


def compare(draw: random.Random, count: int) -> list[float]:
    (search, layouts), errors = draw_layouts(draw, count), []
    for layout in layouts:
        stage = draw.randrange(layout.pp)
        peaks = _core.replay(search.trace_stage(layout, stage).trace, without_limit(layout.allocator))
        errors.append(layout.stages[stage].peak_reserved / peaks["reserved"] - 1)
        print(f"  {errors[-1]:+6.1%}: stage {stage} of {describe(layout)}; x {layout.accumulation}", flush=True)
    return errors


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=40)
    parser.add_argument("--models", type=int, default=24)
    options = parser.parse_args()
    source = random.Random(options.seed)
    found = [error for _ in range(options.models) for error in compare(source, 5)]
    median = statistics.median(map(abs, found))
    print(f"{len(found)} layouts: {min(found):+.1%} to {max(found):+.1%}, and {median:.1%} off in the median")
