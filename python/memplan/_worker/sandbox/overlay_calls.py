"""Routes the standard library's file functions through an Overlay."""

from __future__ import annotations

import builtins
import contextlib
import importlib.machinery
import io
import os
import posix
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from memplan._base.patching import Function, after_import, wrap
from memplan._worker.sandbox.overlay import Overlay
from memplan._worker.sandbox.view import absolute, mode_of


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

    for name in ("stat", "lstat", "access", "readlink", "statvfs", "chdir", "listxattr", "getxattr"):
        wrap(os, name)(look_up)

    @wrap(os, "getcwd")
    def _(original: Function) -> Any:
        return original() if overlay.is_empty else overlay.path_of(original())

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
        return original(file, *args, **kwargs)

    builtins.open = overlaid_open

    @wrap(os, "truncate")
    def _(original: Function, path: Any, length: int) -> None:
        original(path if isinstance(path, int) else overlay.for_editing(absolute(path), length > 0), length)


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

    def make(original: Function, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        original(overlay.for_making(absolute(path, dir_fd)), *args, **kwargs)

    for name in ("mkdir", "mkfifo", "mknod"):
        wrap(os, name)(make)

    @wrap(os, "symlink")
    def _(
        original: Function, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        original(src, overlay.for_making(absolute(dst, dir_fd)))

    @wrap(os, "link")
    def _(original: Function, src: Any, dst: Any, **options: Any) -> None:
        # A link to the real file would let a write reach it.
        source = overlay.for_editing(absolute(src, options.get("src_dir_fd")))
        original(source, overlay.for_making(absolute(dst, options.get("dst_dir_fd"))))

    def set_attribute(original: Function, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        follow = kwargs.get("follow_symlinks", original is not posix.lchown)
        entry = overlay.for_editing(absolute(path, dir_fd), follow=follow)
        # A real folder or link has no copy, so it keeps its attributes.
        if not (mode_of(entry) and overlay.is_guarded(entry)):
            original(entry, *args, **kwargs)

    def set_on_descriptor(original: Function, fd: int, *args: Any, **kwargs: Any) -> None:
        if not (mode_of(entry := overlay.resolve(absolute(fd))) and overlay.is_guarded(entry)):
            original(fd, *args, **kwargs)

    for name in ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr"):
        wrap(os, name)(set_attribute)
    for name in ("fchmod", "fchown"):
        wrap(os, name)(set_on_descriptor)


def _patch_native_users(overlay: Overlay) -> None:
    """The parts of the standard library that reach files without `os` or `open`."""

    # A temporary file's name is often given to native code or another program, so it has to be real.
    @wrap(tempfile, "_sanitize_params")
    def _(original: Function, prefix: Any, suffix: Any, folder: Any) -> Any:
        prefix, suffix, chosen, kind = original(prefix, suffix, folder)
        own = os.fsencode(overlay.temporary) if kind is bytes else overlay.temporary
        return prefix, suffix, own if folder is None else chosen, kind

    @wrap(importlib.machinery.SourceFileLoader, "get_data")
    def _(original: Function, loader: object, path: str) -> Any:
        return original(loader, path if overlay.is_empty else overlay.resolve(absolute(path)))

    @wrap(importlib.machinery.ExtensionFileLoader, "create_module")
    def _(original: Function, loader: object, spec: Any) -> Any:
        if not overlay.is_guarded(entry := overlay.resolve(absolute(spec.origin))):
            spec.origin = entry
        return original(loader, spec)

    importer = vars(sys.modules["importlib._bootstrap_external"])
    importer["_os"] = os

    # A real folder's time does not change when the program adds a module to it, so its listing would stay cached.
    @wrap(importlib.machinery.FileFinder, "find_spec")
    def _(original: Function, finder: Any, *args: Any) -> Any:
        if not overlay.is_empty and overlay.has_changes_in(finder.path):
            finder.invalidate_caches()
        return original(finder, *args)

    def connect(original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        scheme = "file:" if kwargs.get("uri") and name.startswith("file:") else ""
        path, mark, query = name.removeprefix(scheme).partition("?") if scheme else (name, "", "")
        if path not in ("", ":memory:") and "mode=memory" not in query:
            database = scheme + overlay.for_writing(absolute(path), os.O_RDWR | os.O_CREAT) + mark + query
        return original(database, *args, **kwargs)

    def patch_sqlite(package: Any) -> None:
        package.connect = wrap(package.dbapi2, "connect")(connect)

    after_import("sqlite3", patch_sqlite)


def _rebind_held_references(originals: dict[str, Any]) -> None:
    """A module that was imported earlier may hold a function itself, as in `from os import remove`."""
    patched = {id(each): getattr(os, name) for name, each in originals.items() if getattr(os, name) is not each}
    patched[id(vars(sys.modules["_io"])["open"])] = io.open
    for name, module in list(sys.modules.items()):
        held = vars(module) if isinstance(module, ModuleType) and name not in ("posix", "_io") else {}
        held.update({key: patched[id(value)] for key, value in list(held.items()) if id(value) in patched})
    for method in vars(vars(tempfile)["_TemporaryFileCloser"]).values():
        if getattr(method, "__defaults__", None):
            method.__defaults__ = tuple(patched.get(id(value), value) for value in method.__defaults__)


def keep_capabilities_of_os() -> None:
    """shutil looks a function up in these sets to learn which arguments it takes."""
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([getattr(os, function.__name__) for function in supported])


def install(overlay: Overlay) -> None:
    originals = dict(vars(os))
    _patch_lookups(overlay)
    _patch_opening(overlay)
    _patch_changes(overlay)
    _patch_native_users(overlay)
    _rebind_held_references(originals)
    keep_capabilities_of_os()
