"""Which GPU a prediction is for."""

from __future__ import annotations

import functools
import os
import subprocess

from memplan import _core
from memplan.errors import BadInput


@functools.cache
def _installed() -> list[list[str]]:
    """(index, uuid, name) of each GPU, asked of nvidia-smi so that no CUDA context is made."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [row for line in listing.splitlines() if len(row := line.split(", ", 2)) == 3]


def local_gpu_name() -> str | None:
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    for index, uuid, name in _installed():
        if wanted == index or (wanted and uuid.startswith(wanted)):
            return name
    return None


def choose_gpu(name: str | None) -> tuple[_core.GpuProfile, list[str]]:
    """The profile, and what was assumed in choosing it."""
    if name is not None:
        return _core.find_gpu(name), []
    local = local_gpu_name()
    if local is None:
        return _core.find_gpu("h100"), ["No GPU was named and this machine has none, so the prediction is for an H100."]
    try:
        return _core.find_gpu(local), [f"No GPU was named, so the prediction is for this machine's {local}."]
    except BadInput as error:
        raise BadInput(f"{error}. Name the nearest with --gpu, and give this card's memory with --budget") from None
