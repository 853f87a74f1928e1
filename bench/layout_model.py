"""Holds the layout search's memory model against traces of the same layouts: python bench/layout_model.py"""

from __future__ import annotations

import argparse
import random
import statistics
from pathlib import Path

from memplan._formats.job import UnsplitModel
from memplan._native import _core
from memplan._parallel.request import Request
from memplan._parallel.search import Search, factorings
from memplan._parallel.text import describe
from memplan._tracing.configs import read_config, tracer_for
from memplan._tracing.settings import parse_settings
from memplan._tracing.world import World
from msgspec.structs import replace

LLAMA = str(Path(__file__).with_name("configs") / "llama_8b.json")
SHAPES = {
    "wide": {"num_hidden_layers": 8},
    "tied": {"num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "deep": {"num_hidden_layers": 16, "vocab_size": 32000},
}


def compare(draw: random.Random, layouts: int) -> list[float]:
    shape, mixed = draw.choice(list(SHAPES)), draw.choice([None, None, "bfloat16"])
    lora, length = draw.choice([None, None, None, 16]), draw.choice([512, 2048, 8192])
    model = read_config(LLAMA, dtype=mixed and "fp32", mixed_precision=mixed, lora=lora)
    model = replace(model, config=model.config | SHAPES[shape])
    settings = parse_settings("h100", draw.choice(["12GiB", "24GiB", "70GiB"]), None, 1)
    request = Request.parse(settings, World.parse(8, 8, None, 0), draw.choice([8, 64]), {}, (None, None), mixed)
    unsplit = UnsplitModel(config=model, length=length, optimizer="adamw")
    search, ratios = Search(tracer_for(model, settings), unsplit, request, print), []
    print(f"{shape}, {length} tokens, mixed {mixed}, LoRA {lora}")
    fitting = [found for degrees in factorings(8) if not isinstance(found := search.model(degrees), str)]
    for layout in draw.sample(fitting, min(layouts, len(fitting))):
        stage = draw.randrange(layout.pp)
        unlimited = _core.Scenario(layout.allocator, 1 << 58, 0, 0, None)
        peaks = _core.replay(search.trace_stage(layout, stage).trace, unlimited)
        ratios.append(layout.stages[stage].peak_reserved / peaks["reserved"])
        print(f"  {ratios[-1]:.2f}, {peaks['allocated'] / peaks['reserved']:.0%} allocated:", end=" ")
        print(f"stage {stage} of {describe(layout)}; x {layout.accumulation}", flush=True)
    return ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", type=int, default=10)
    options = parser.parse_args()
    source = random.Random(options.seed)
    found = [ratio for _ in range(options.models) for ratio in compare(source, 5)]
    print(f"{len(found)} ratios: {min(found):.2f} to {max(found):.2f}, median {statistics.median(found):.2f}")
