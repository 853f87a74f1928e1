"""The Python programs that a script started and did not wait for. They may not have reached the GPU yet."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

_PYTHON = re.compile(r"\b(python|torchrun|accelerate|deepspeed)")
# The worker's own forks, and multiprocessing's processes, which are waited for when the worker exits.
_ACCOUNTED_FOR = re.compile(r"memplan\._base\.child_main|from multiprocessing\.|torch_shm_manager")


def _running() -> list[str]:
    commands = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.getpgid(int(name)) == os.getpgrp():
                commands.append(os.fsdecode(Path("/proc", name, "cmdline").read_bytes()).replace("\0", " ").strip())
    return [command for command in commands if _PYTHON.search(command) and not _ACCOUNTED_FOR.search(command)]


def wait_for(seconds: float) -> list[str]:
    """Returns the commands of those that are running even then."""
    deadline = time.monotonic() + seconds
    while (found := _running()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found
