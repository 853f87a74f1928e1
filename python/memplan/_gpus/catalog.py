"""The GPU profiles that memplan knows, and which one a prediction is for."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
import subprocess

from memplan._base.errors import BadInput, MemplanError
from memplan._formats.gpu_profile import GpuProfile
from memplan._gpus.cache import Cache
from memplan._gpus.derived import derived_name, derived_profile
from memplan._native import _core

_DRIVERS_DIFFER_BY = 256 << 20


def _ask_nvidia_smi(field: str) -> str | None:
    """A fact about the GPU that a script here would use. Unlike torch, nvidia-smi makes no CUDA context."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    query = ["nvidia-smi", f"--query-gpu=index,uuid,{field}", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        for line in subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines():
            row = line.split(", ", 2)
            if len(row) == 3 and wanted and (wanted == row[0] or row[1].startswith(wanted)):
                return row[2]
    return None


@functools.cache
def local_gpu_name() -> str | None:
    return _ask_nvidia_smi("name")


@functools.cache
def _local_capability_and_size() -> tuple[int, int] | None:
    """CUDA sees the memory that the driver has not reserved. Older drivers give neither figure."""
    facts = _ask_nvidia_smi("compute_cap,memory.total,memory.reserved") or ""
    found = re.fullmatch(r"(\d+)\.(\d), (\d+), (\d+)", facts)
    return (int(found[1] + found[2]), (int(found[3]) - int(found[4])) << 20) if found else None


def local_memory_in_use() -> int:
    """The bytes that a display and other processes hold, or 0 if the driver does not say."""
    mebibytes = _ask_nvidia_smi("memory.used") or ""
    return int(mebibytes) << 20 if mebibytes.isdecimal() else 0


def built_in_gpus() -> list[GpuProfile]:
    return [GpuProfile.from_json(fields) for fields in _core.known_gpus()]


def known_gpus() -> list[GpuProfile]:
    """A calibrated profile takes the place of the built-in one for its card."""
    gpus = built_in_gpus()
    # An unusable cache is no error here. The worker reads it too, and reports it in the trace's assumptions.
    with contextlib.suppress(MemplanError):
        gpus += Cache().profiles()
    return list({gpu.device_name: gpu for gpu in gpus}.values())


def _profile_of(device_name: str, total_memory: int, among: list[GpuProfile]) -> GpuProfile | None:
    """One name can stand for several sizes, and ECC takes memory, so the size must match too."""
    for gpu in among:
        if gpu.device_name == device_name and abs(total_memory - gpu.total_memory) <= _DRIVERS_DIFFER_BY:
            return gpu
    return None


def profile_name(device_name: str, total_memory: int) -> str:
    """Names a card as the built-in profiles are named: "NVIDIA RTX A6000" is rtxa6000-48gb."""
    if built_in := _profile_of(device_name, total_memory, built_in_gpus()):
        return built_in.name
    family = re.sub(r"nvidia|geforce|tesla|[^a-z0-9]", "", device_name.lower()) or "gpu"
    # CUDA sees a little less than the size on the box.
    return f"{family}-{2 * math.ceil(total_memory / 2**31)}gb"


def find_gpu(name: str) -> GpuProfile:
    gpus = known_gpus()
    return derived_profile(name, gpus) or gpus[_core.find_gpu(name, gpus)]


def name_for_card(device_name: str, capability: int, total_memory: int) -> str:
    known = _profile_of(device_name, total_memory, known_gpus())
    return known.name if known else derived_name(capability, total_memory)


def choose_gpu(name: str | None) -> tuple[GpuProfile, list[str]]:
    """Returns the profile, and the assumptions that were made in choosing it."""
    if name is not None:
        return find_gpu(name), []
    local = local_gpu_name()
    if local is None:
        return find_gpu("h100"), ["No GPU was named and this machine has none, so the prediction is for an H100."]
    try:
        card = _local_capability_and_size()
        gpu = find_gpu(name_for_card(local, *card) if card else local)
    except BadInput:
        raise BadInput(
            f"this machine's {local} has no profile: `memplan calibrate` measures one, or name another GPU with --gpu"
        ) from None
    return gpu, [f"No GPU was named, so the prediction is for this machine's {local}."]
