"""Gives each GPU run a process of its own, and pays for the imports once."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def fresh_processes(at_once: int, *modules: str) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "transformers.models.llama.modeling_llama", *modules])
    return ProcessPoolExecutor(at_once, context, max_tasks_per_child=1)
