"""Flushes the files that a program left open, as the interpreter would on its way out."""

from __future__ import annotations

import builtins
import contextlib
import io
import sys
import weakref
from typing import IO, Any

from memplan._base.patching import Function, wrap

_open_files: weakref.WeakSet[IO[Any]] = weakref.WeakSet()


def watch() -> None:
    @wrap(io, "open")
    def watched_open(original: Function, *args: Any, **kwargs: Any) -> Any:
        opened = original(*args, **kwargs)
        if opened.writable():
            _open_files.add(opened)
        return opened

    builtins.open = watched_open


def flush() -> None:
    for file in (sys.stdout, sys.stderr, *_open_files):
        with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
            file.flush()
