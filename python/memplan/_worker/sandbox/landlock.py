"""Has the kernel deny every write outside one folder, for this thread and whatever it starts."""

from __future__ import annotations

import contextlib
import os
import posix
import struct
from pathlib import Path

from memplan._worker.sandbox.system_calls import call

# From linux/landlock.h and linux/prctl.h. The calls have these numbers on every architecture that torch runs on.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _SET_NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _REMOVE_OR_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14
# Before version 3 (Linux 6.2), Landlock lets a file be truncated.
_OLDEST_VERSION = 3


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = posix.open(path, os.O_PATH)
    try:
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    finally:
        posix.close(descriptor)


def allow_writes_only_in(folder: Path) -> bool:
    """Returns whether the kernel did it."""
    everything = _WRITE_FILE | _REMOVE_OR_MAKE | _MOVE | _TRUNCATE
    try:
        if call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION) < _OLDEST_VERSION:
            return False
        ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", everything), 8, 0)
    except OSError:
        return False
    try:
        _allow(ruleset, str(folder), everything)
        # Data loaders need shared memory, CUDA needs its devices, and the output may be opened as /dev/stdout.
        streams = [(f"/proc/self/fd/{number}", _WRITE_FILE | _TRUNCATE) for number in (1, 2)]
        for path, rights in (("/dev/shm", everything), ("/dev", _WRITE_FILE), ("/proc", _WRITE_FILE), *streams):
            with contextlib.suppress(OSError):
                _allow(ruleset, path, rights)
        call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        call("syscall", _RESTRICT_SELF, ruleset, 0)
    except OSError:
        return False
    finally:
        posix.close(ruleset)
    return True
