"""Trains a job on the GPU and prints its peaks as JSON: python bench/record_job.py FILE NAME"""

import json
import runpy
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
    stats = torch.cuda.memory_stats()
    if stats["num_alloc_retries"]:
        sys.exit("the card filled up: leave the GPU to this job")
    peaks = {f"peak_{name}": stats[f"{name}_bytes.all.peak"] for name in ("allocated", "reserved", "requested")}
    print(json.dumps({sys.argv[1]: {"default": peaks | {"out_of_memory": False}}}))
