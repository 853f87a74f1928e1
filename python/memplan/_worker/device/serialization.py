"""Keeps torch.save and torch.load from touching the bytes of large tensors."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from memplan._base.patching import Function, replace, wrap
from memplan._native import _tracer

LARGE_RECORD = 1 << 20
_state = threading.local()


@contextlib.contextmanager
def sparse_records() -> Iterator[None]:
    """Within it, torch.save leaves a hole in the file for each large storage."""
    _state.sparse = True
    try:
        yield
    finally:
        _state.sparse = False


class _SparseWriter:
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)

    def write_record(self, name: str, data: object, size: int) -> None:
        if name.startswith("data/") and size >= LARGE_RECORD:
            self._writer.write_record_metadata(name, size)
        else:
            self._writer.write_record(name, data, size)


def install() -> None:
    @wrap(torch.serialization, "_save")
    def _(save: Function, value: object, writer: Any, *args: Any) -> None:
        save(value, _SparseWriter(writer) if getattr(_state, "sparse", False) else writer, *args)

    from_file = torch.UntypedStorage.from_file

    def mapped(*args: Any, **kwargs: Any) -> Any:
        storage = from_file(*args, **kwargs)
        _tracer.mark_file_backed(storage._cdata)
        return storage

    replace(torch.UntypedStorage, from_file=staticmethod(mapped))
