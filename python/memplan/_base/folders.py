"""Temporary folders, and copies that keep a file's holes."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PIECE = 1 << 24


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _remove(folder: Path) -> None:
    # overlayfs leaves folders that even their owner may not list. A link is skipped, since chmod would follow it.
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def scratch_folder(inside: Path | None = None) -> Iterator[Path]:
    folder, owner = Path(tempfile.mkdtemp(prefix="memplan-", dir=inside)).resolve(), os.getpid()
    try:
        yield folder
    finally:
        # A forked child gets here too, while its parent still uses the folder.
        if os.getpid() == owner:
            _remove(folder)


def is_sparse(status: os.stat_result) -> bool:
    return status.st_blocks * 512 < status.st_size


def _data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end


def copy_with_holes(source: str | Path, destination: str | Path) -> None:
    """Copies the contents alone. A traced checkpoint is mostly holes, which a plain copy would fill."""
    with open(source, "rb", buffering=0) as original, open(destination, "wb") as copy:
        for start, end in _data_ranges(original.fileno()):
            copy.seek(start)
            for offset in range(start, end, _PIECE):
                copy.write(os.pread(original.fileno(), min(_PIECE, end - offset), offset))
        copy.truncate(os.fstat(original.fileno()).st_size)
