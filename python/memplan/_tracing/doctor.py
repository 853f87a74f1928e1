"""Checks the installation: the torch build, the GPU and the cache."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

from memplan._base.allocator_settings import allocator_from
from memplan._base.errors import MemplanError
from memplan._base.sizes import format_size
from memplan._formats.job import ScriptProgram
from memplan._gpus.cache import Cache
from memplan._gpus.catalog import choose_gpu, local_gpu_name, local_memory_in_use
from memplan._native import _core
from memplan._tracing.script import trace_script
from memplan._tracing.settings import parse_settings

_SAMPLE = "import torch\ntorch.nn.Linear(8, 8).cuda()(torch.ones(8, device='cuda')).sum().backward()\n"


def _tracer() -> str:
    with tempfile.TemporaryDirectory(prefix="memplan-") as folder:
        (script := Path(folder, "sample.py")).write_text(_SAMPLE)
        trace_script(ScriptProgram([str(script)]), parse_settings("h100", allocator="", steps=1), print)
    return f"{_core.BUILT_FOR_TORCH}, the one that memplan was built against; a small script traces"


def _gpu() -> str:
    if local_gpu_name() is None:
        return "none, which only run, verify, calibrate and profile need"
    gpu, used = choose_gpu(None)[0], local_memory_in_use()
    how = "a measured profile" if gpu.measured else f"the profile {gpu.name}; `memplan calibrate` measures it"
    return f"{local_gpu_name()}, with {format_size(used)} in use now, and {how}"


def _cache() -> str:
    cache = Cache()
    counts = cache.platforms()
    return f"{cache.path}, with {sum(counts.values())} measured calls and {len(cache.profiles())} profiles"


def _allocator() -> str:
    _core.check_allocator(settings := allocator_from(os.environ))
    return settings or "the default settings"


def _transformers() -> str:
    try:
        return metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return "not installed; only the commands that take a config need it"


def examine() -> Iterator[tuple[str, bool, str]]:
    """Gives the name of each check, whether it passed, and what it found."""
    checks: dict[str, Callable[[], str]] = {
        "torch": _tracer,
        "GPU": _gpu,
        "cache": _cache,
        "allocator": _allocator,
        "transformers": _transformers,
    }
    for name, check in checks.items():
        try:
            yield name, True, check()
        except MemplanError as error:
            yield name, False, str(error)
