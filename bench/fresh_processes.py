"""Gives each GPU run a process of its own, and pays for the imports once."""

from __future__ import annotations

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def fresh_processes(at_once: int, *modules: str) -> ProcessPoolExecutor:
    # The server finds `preloaded` only through this variable, in some versions of Python.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), os.path.dirname(__file__))))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded", *modules])
    return ProcessPoolExecutor(at_once, context, max_tasks_per_child=1)
