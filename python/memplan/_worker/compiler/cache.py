"""Gives the compiler memplan's own cache, so that a second trace skips it and the user's caches are never used.

The trace writes to its private view of that folder. `_tracing/downloads.py` keeps the compiled graphs afterwards.
"""

from __future__ import annotations

import hashlib
import os
from typing import Any

import torch

from memplan._base.patching import Function, rebind, replace, wrap
from memplan._gpus.cache import COMPILER_WAS_TIMED, compiler_folder
from memplan._worker.compiler.state import state


def _folder() -> str:
    os.makedirs(folder := compiler_folder(), exist_ok=True)
    return str(folder)


def keep_nothing() -> None:
    """A graph that was timed while it was compiled is not kept, since a later trace would lack that memory."""
    with open(os.path.join(_folder(), COMPILER_WAS_TIMED), "w"):
        pass


def _move_folder(module: Any) -> None:
    rebind(module.cache_dir, _folder)
    # Importing Dynamo must write nothing outside the view, and the warm worker imports it before it has a job.
    rebind(module.default_cache_dir, _folder)


def _configure(config: Any) -> None:
    replace(
        config,
        compile_threads=1,
        autotune_in_subproc=False,
        bundle_triton_into_fx_graph_cache=False,
        fx_graph_remote_cache=False,
        autotune_remote_cache=False,
    )


def _skip_hashing_triton(module: Any) -> None:
    """Its key is a hash of hundreds of megabytes of its compiler, which a trace never runs."""
    if module.HAS_TRITON:
        rebind(module.triton_key, lambda: module.triton.__version__)


def _tag_by_source(module: Any) -> None:
    """A wrapper names its modules and lines, which the compiler's own key leaves out."""

    @wrap(module, "compile_fx")
    def _(compile_graph: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
        gpu = torch.cuda.get_device_properties()
        places = [(node.stack_trace, list(node.meta.get("nn_module_stack", {}).values())) for node in graph.graph.nodes]
        tagged = repr((places, gpu.name, gpu.multi_processor_count, state.outcome))
        replace(torch.compiler.config, cache_key_tag=hashlib.sha256(tagged.encode(errors="replace")).hexdigest())
        return compile_graph(graph, *args, **kwargs)


HOOKS: dict[str, Function] = {
    "torch._inductor.runtime.cache_dir_utils": _move_folder,
    "torch._inductor.config": _configure,
    "torch._inductor.runtime.triton_compat": _skip_hashing_triton,
    "torch._inductor.compile_fx": _tag_by_source,
    "torch.utils._triton": lambda module: rebind(module.triton_hash_with_backend, lambda: "virtual"),
}
