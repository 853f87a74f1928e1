"""Really trains what `memplan estimate` traces, on a GPU: python bench/train_config.py CONFIG BATCH LENGTH"""

from __future__ import annotations

import argparse
import itertools

import torch
from memplan._base.sizes import parse_size
from memplan._tracing.configs import read_config
from memplan._worker.programs.config_training import train

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("batch", type=int)
    parser.add_argument("length", type=int)
    parser.add_argument("--budget", default="100%")
    parser.add_argument("--lora", type=int)
    options = parser.parse_args()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(parse_size(options.budget, total) / total)
    model = read_config(options.config, lora=options.lora)
    for _ in itertools.islice(train(model, options.batch, options.length), 3):
        print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
