"""Gives a worker's program a private view of the files: it reads back what it writes, and no real file changes.

The kernel provides the view where it can (`namespace`). Elsewhere the standard library's file functions are replaced
(`overlay`), and `landlock` denies the writes that go around them. This package loads before torch does.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from memplan._base.errors import BadInput, Unsupported
from memplan._formats.job_folder import JobFolder
from memplan._formats.views import GUARDS, Entered, Guard
from memplan._worker.sandbox import landlock, mounted_calls, namespace, open_files, overlay_calls
from memplan._worker.sandbox.overlay import Overlay
from memplan._worker.sandbox.view import View

__all__ = ["View", "advice_for", "enter", "join", "open_files", "prepare", "visit"]

_VARIABLE = "MEMPLAN_SANDBOX"
_ADVICE: dict[Guard, tuple[tuple[str, ...], str]] = {
    "user-namespace": (
        ("Value too large", "Read-only file system"),
        f"A trace's private view may not cover that folder: try {_VARIABLE}=landlock",
    ),
    "namespace": (
        ("Read-only file system",),
        f"A trace's private view may not cover that folder: try {_VARIABLE}=landlock",
    ),
    "landlock": (
        ("Permission denied", "non-zero exit status"),
        "This kernel gives memplan no mount namespace, so native code and other programs may not write files",
    ),
}

# The state of this process: the namespace that it is in, the overlay under its file functions, and its guard.
_namespace: Guard | None = None
_overlay: Overlay | None = None
_guard: Guard | None = None


def prepare() -> None:
    """Call it while the process has one thread, since the kernel gives no user namespace after that."""
    global _namespace
    for guard in GUARDS[:2]:
        if _namespace is None and os.environ.get(_VARIABLE, "") in ("", guard):
            _namespace = guard if namespace.unshare(as_user=guard == "user-namespace") else None


def _mount(folder: JobFolder, start: JobFolder | None) -> Path | None:
    """The root of a new view, unless the kernel gives none."""
    asked = os.environ.get(_VARIABLE, "")
    if asked not in ("", *GUARDS):
        raise BadInput(f"{_VARIABLE} is {asked!r}: choose one of {', '.join(GUARDS)}")
    problem = "it refuses the namespace"
    if _namespace and _overlay is None and asked in ("", _namespace):
        try:
            return namespace.mount_view(folder, start, as_user=_namespace == "user-namespace")
        except OSError as error:
            problem = str(error)
    if asked in GUARDS[:2]:
        raise Unsupported(f"this kernel does not offer {_VARIABLE}={asked} ({problem}): unset that variable")
    return None


def _divert(folder: JobFolder, start: JobFolder | None, writable: Path) -> tuple[Guard, Overlay]:
    global _overlay
    if _overlay is None:
        overlay_calls.install(_overlay := Overlay(folder))
    _overlay.begin(folder, start)
    asked = os.environ.get(_VARIABLE)
    if asked != "python" and landlock.allow_writes_only_in(writable):
        return "landlock", _overlay
    if asked == "landlock":
        raise Unsupported(f"this kernel does not offer {_VARIABLE}={asked}: unset that variable")
    return "python", _overlay


def enter(folder: JobFolder, start: JobFolder | None = None) -> View:
    """Moves this process into a view for good. It shows the real files, and what was written in `start`'s view."""
    global _guard
    if _namespace:
        namespace.detach()
    root = _mount(folder, start)
    if root is None or _namespace is None:
        _guard, view = _divert(folder, start, folder.path)
        folder.record(Entered(_guard))
        open_files.watch()
        return view
    namespace.change_root(root)
    if _namespace == "user-namespace":
        namespace.drop_capabilities()
    _guard = _namespace
    folder.record(Entered(_guard))
    open_files.watch()
    return join(folder)


def join(folder: JobFolder) -> View:
    """For a Python child of a process that is in `folder`'s view."""
    guard = next(event.guard for event in folder.events() if isinstance(event, Entered))
    if guard in GUARDS[:2]:
        mounted_calls.install()
        return View(folder)
    overlay_calls.install(overlay := Overlay(folder))
    return overlay


@contextlib.contextmanager
def visit(folder: JobFolder, start: JobFolder | None, writable: Path) -> Iterator[None]:
    """A view for the warm worker's imports. Landlock cannot be undone, so `writable` must hold all later jobs."""
    if root := _mount(folder, start):
        with namespace.inside(root):
            yield
    else:
        _, overlay = _divert(folder, start, writable)
        try:
            yield
        finally:
            overlay.end()


def advice_for(error: BaseException) -> str:
    """A remedy, if the guard may have caused this error of the program's."""
    signs, advice = _ADVICE.get(_guard, ((), "")) if _guard else ((), "")
    return advice if any(sign in str(error) for sign in signs) else ""
