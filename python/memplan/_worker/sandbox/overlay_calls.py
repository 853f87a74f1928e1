"""Routes the standard library's file functions through an Overlay."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import posix
import shutil
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

from memplan._base.patching import Function, wrap
from memplan._worker.sandbox.overlay import Overlay

# The script's open files, which a trace that ends abruptly must still flush.
open_files: weakref.WeakSet[IO[Any]] = weakref.WeakSet()


def absolute(path: Any, dir_fd: int | None = None) -> str:
    """Unlike os.path.abspath, it leaves '..' for the overlay, which knows about links."""
    if isinstance(path, int):
        return f"/proc/self/fd/{path}"
    name = os.fsdecode(path)
    if not name:
        raise FileNotFoundError(2, os.strerror(2), name)
    return name if name.startswith("/") else f"{os.getcwd() if dir_fd is None else absolute(dir_fd)}/{name}"


class _Entry:
    """An os.DirEntry for a folder that the overlay has changed."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)
        self._full = Path(absolute(folder), os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._full, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._full).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._full.is_dir() and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._full.is_file() and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return self._full.is_symlink()

    def is_junction(self) -> bool:
        return False


class _Scan(contextlib.AbstractContextManager["_Scan"]):
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


def _patch_lookups(overlay: Overlay) -> None:
    def look_up(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
        if overlay.is_empty or isinstance(path, int):
            return original(path, *args, **kwargs)
        follow = kwargs.get("follow_symlinks", original not in (posix.lstat, posix.readlink))
        return original(overlay.resolve(absolute(path, kwargs.pop("dir_fd", None)), follow), *args, **kwargs)

    for name in ("stat", "lstat", "access", "readlink", "chmod", "utime", "listxattr", "getxattr", "setxattr"):
        wrap(os, name)(look_up)

    def is_changed(path: Any) -> bool:
        if overlay.is_empty:
            return False
        folder = overlay.resolve(absolute(path))
        moved = not isinstance(path, int) and folder != os.path.normpath(absolute(path))
        return moved or overlay.has_changes_in(folder)

    @wrap(os, "listdir")
    def _(original: Function, path: Any = None) -> Any:
        path = "." if path is None else path
        if not is_changed(path):
            return original(path)
        names = overlay.list_folder(absolute(path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    @wrap(os, "scandir")
    def _(original: Function, path: Any = None) -> Any:
        path = "." if path is None else path
        return _Scan(iter([_Entry(path, name) for name in os.listdir(path)])) if is_changed(path) else original(path)


def _patch_opening(overlay: Overlay) -> None:
    @wrap(os, "open")
    def _(original: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            return original(overlay.for_writing(absolute(path, dir_fd), flags), flags, mode)
        if overlay.is_empty:
            return original(path, flags, mode, dir_fd=dir_fd)
        return original(overlay.resolve(absolute(path, dir_fd)), flags, mode)

    def opener(path: str, flags: int) -> int:
        try:
            return os.open(path, flags, 0o666)
        except OSError as error:
            error.filename = path
            raise

    @wrap(io, "open")
    def overlaid_open(original: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, int) and len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = opener
        opened = original(file, *args, **kwargs)
        if opened.writable():
            open_files.add(opened)
        return opened

    builtins.open = overlaid_open
    # These took their own reference to open() when they were imported.
    for module, name in (("tarfile", "bltn_open"), ("bz2", "_builtin_open")):
        if module in sys.modules:
            setattr(sys.modules[module], name, overlaid_open)

    @wrap(os, "truncate")
    def _(original: Function, path: Any, length: int) -> None:
        if isinstance(path, int):
            original(path, length)
            return
        with open(path, "wb") as file:
            file.truncate(length)


def _patch_changes(overlay: Overlay) -> None:
    def remove(original: Function, path: Any, *, dir_fd: int | None = None) -> None:
        overlay.remove(absolute(path, dir_fd), is_folder=original is posix.rmdir)

    def rename(
        _: Function, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        overlay.rename(absolute(src, src_dir_fd), absolute(dst, dst_dir_fd))

    for name in ("remove", "unlink", "rmdir"):
        wrap(os, name)(remove)
    for name in ("rename", "replace"):
        wrap(os, name)(rename)

    @wrap(os, "mkdir")
    def _(_: Function, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        overlay.make_folder(absolute(path, dir_fd), mode)

    @wrap(os, "symlink")
    def _(
        original: Function, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        link = absolute(dst, dir_fd)
        original(src, overlay.for_linking(link, os.path.join(os.path.dirname(link), os.fsdecode(src))))

    @wrap(os, "link")
    def _(original: Function, src: Any, dst: Any, **options: Any) -> None:
        source = absolute(src, options.get("src_dir_fd"))
        original(overlay.resolve(source), overlay.for_linking(absolute(dst, options.get("dst_dir_fd")), source))

    @wrap(shutil, "copyfile")
    def _(original: Function, src: Any, dst: Any, **options: Any) -> Any:
        if not os.path.isfile(src) or not overlay.is_diverted(absolute(src)) or overlay.is_diverted(absolute(dst)):
            return original(src, dst, **options)
        # A copy of a checkpoint is a checkpoint, and copying would fill its holes.
        posix.link(overlay.resolve(absolute(src)), overlay.divert(absolute(dst)))
        return dst


def install(overlay: Overlay) -> None:
    _patch_lookups(overlay)
    _patch_opening(overlay)
    _patch_changes(overlay)
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([getattr(os, function.__name__) for function in supported])
