"""Sends torch's own checkpoints through the overlay. Its writers and readers are native code, which would bypass it."""

from __future__ import annotations

import io
import os
import stat
import zipfile
from typing import Any

import torch

from memplan._base.patching import Function, wrap
from memplan._native import _tracer
from memplan._worker.device.serialization import sparse_records
from memplan._worker.sandbox.overlay import Overlay
from memplan._worker.sandbox.overlay_calls import absolute


def note_diverted() -> None:
    _tracer.assume("Checkpoints were not saved, and no existing file was replaced, moved or deleted.")


def _is_path(target: object) -> bool:
    return isinstance(target, str | bytes | os.PathLike)


def _path_of(file: Any) -> str | None:
    """The regular file behind an open file object, if it has one with a name."""
    try:
        status = os.fstat(file.fileno())
    except (AttributeError, OSError, ValueError):
        return None
    return absolute(file.fileno()) if stat.S_ISREG(status.st_mode) and status.st_nlink else None


def install(overlay: Overlay) -> None:
    def divert_open_file(file: Any, path: str) -> None:
        if not overlay.is_diverted(path):
            file.flush()
            with open(overlay.divert(path), "w+b") as diverted:
                os.dup2(diverted.fileno(), file.fileno())

    @wrap(torch.serialization, "save")
    def save(original: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if _is_path(f):
            f = overlay.divert(absolute(f))
        elif path := _path_of(f):
            divert_open_file(f, path)
        else:
            original(obj, f, *args, **kwargs)
            return
        with sparse_records():
            original(obj, f, *args, **kwargs)

    @wrap(torch.serialization, "load")
    def load(original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_path(f):
            path = overlay.resolve(absolute(f)) if os.path.exists(f) else None
        else:
            path = _path_of(f) if isinstance(f, io.BufferedReader) and f.tell() == 0 else None
        if path is not None and zipfile.is_zipfile(path):
            return original(path, *args, **kwargs | {"mmap": True})
        return original(f, *args, **kwargs)

    def save_scripted(original: Function, module: object, f: Any, **kwargs: Any) -> Any:
        return original(module, overlay.divert(absolute(f)), **kwargs)

    torch.save, torch.load = save, load
    wrap(vars(torch.jit)["RecursiveScriptModule"], "save")(save_scripted)
