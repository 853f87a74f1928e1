"""Reads from a job's folder what its program did to the files of its private view."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from memplan._base.folders import is_within
from memplan._formats.job_folder import JobFolder
from memplan._formats.views import Diverted, Layer


class Deleted:
    """The real file or folder is gone from the view."""


class Reused:
    """The file has a new name or new permissions, but the contents of a real one."""


# For each path that the program changed: the file or link that holds what it saw there, unless there is none.
Changes: TypeAlias = dict[Path, Path | Deleted | Reused]
_Found: TypeAlias = Iterator[tuple[Path, Path | Deleted | Reused]]


def _attribute(entry: Path, name: str) -> bytes | None:
    """One of overlayfs's marks."""
    for space in ("trusted", "user"):
        with contextlib.suppress(OSError):
            return os.getxattr(entry, f"{space}.overlay.{name}", follow_symlinks=False)
    return None


def _names_in(folder: Path) -> list[str]:
    try:
        return [] if folder.is_symlink() else sorted(os.listdir(folder))
    except OSError:
        return []


def _hidden_by_folder(path: Path, names: list[str]) -> _Found:
    """What is gone because a new folder, which holds `names`, took the place of whatever was at `path`."""
    if path.is_symlink() or not path.is_dir():
        yield path, Deleted()
    yield from ((path / name, Deleted()) for name in _names_in(path) if name not in names)


def _in_layer(path: Path, upper: Path, hides_real: bool = False) -> _Found:
    mode = upper.lstat().st_mode
    if stat.S_ISCHR(mode):
        yield path, Deleted()
    elif stat.S_ISDIR(mode):
        names, hides_real = _names_in(upper), hides_real or _attribute(upper, "opaque") == b"y"
        if hides_real or not path.is_dir():
            yield from _hidden_by_folder(path, names)
        if _attribute(upper, "redirect"):
            yield path, Reused()
        for name in names:
            yield from _in_layer(path / name, upper / name, hides_real)
    elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        yield path, upper if _attribute(upper, "metacopy") is None else Reused()


def _in_slots(folder: JobFolder, slots: dict[Path, Path | None]) -> _Found:
    added: dict[Path, list[str]] = {}
    for slot in slots:
        added.setdefault(slot.parent, []).append(slot.name)

    def expand(path: Path, entry: Path | None) -> _Found:
        if entry is None:
            yield path, Deleted()
        elif not is_within(str(entry), str(folder.path)):
            yield path, Reused()
        elif entry.is_symlink() or entry.is_file():
            yield path, entry
        elif entry.is_dir():
            names = sorted({*_names_in(entry), *added.get(entry, ())})
            yield from _hidden_by_folder(path, names)
            for name in names:
                yield from expand(path / name, slots.get(entry / name, entry / name))

    for slot, entry in slots.items():
        if not is_within(str(slot), str(folder.path)) and slots.keys().isdisjoint(slot.parents):
            yield from expand(slot, entry)


def read_changes(folder: JobFolder) -> Changes:
    """Call it once the program has ended."""
    changes: Changes = {}
    slots: dict[Path, Path | None] = {}
    for event in folder.events():
        if isinstance(event, Layer):
            changes.update(_in_layer(Path(event.folder), Path(event.upper)))
        elif isinstance(event, Diverted):
            slots[Path(event.slot)] = Path(event.entry) if event.entry else None
    changes.update(_in_slots(folder, slots))
    return {path: each for path, each in changes.items() if not isinstance(each, Deleted) or os.path.lexists(path)}
