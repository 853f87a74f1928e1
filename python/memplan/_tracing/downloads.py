"""Copies finished downloads from a private view to the real caches, so that the next run finds them.

A file is taken for a download only on evidence, and never for where it lies: a cache's folder may hold anything.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from memplan._base.sources import is_installed
from memplan._formats.job_folder import JobFolder
from memplan._formats.views import Downloaded
from memplan._gpus.cache import COMPILER_WAS_TIMED, compiler_folder
from memplan._tracing.changes import Changes
from memplan._tracing.publishing import publish

_HUB_ENTRY = re.compile(r"(.*/(?:models|datasets|spaces|kernels)--[^/]+)/(blobs|snapshots|refs|\.no_exist)/(.+)")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# The later parts of a Hub repository's cache point to the earlier ones.
_HUB_ORDER = ("blobs", "snapshots", "refs", ".no_exist")


def _target(path: Path, link: Path) -> Path:
    return Path(os.path.normpath(path.parent / os.readlink(link)))


def _has_hash(file: Path, name: str) -> bool:
    """The Hub names a large file by its SHA-256, and a small one by its hash in git."""
    digest = hashlib.sha256() if len(name) == 64 else hashlib.sha1(b"blob %d\0" % file.stat().st_size)
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, lambda: digest).hexdigest() == name


def _from_hub(path: Path, source: Path, changes: Changes) -> Path | None:
    """What to publish at this path of the Hub's cache, if it is a whole and true entry."""
    found = _HUB_ENTRY.fullmatch(str(path))
    assert found
    repository, part, rest = Path(found[1]), found[2], found[3]
    if part == "blobs":
        # It may be a link into the store that repositories share.
        contents = changes.get(_target(path, source)) if source.is_symlink() else source
        return contents if isinstance(contents, Path) and _has_hash(contents, rest) else None
    if part == "snapshots":
        blob = _target(path, source) if source.is_symlink() else None
        is_true = blob is not None and blob.parent == repository / "blobs" and blob.is_file()
    elif part == "refs":
        commit = source.read_text(errors="replace") if source.stat().st_size == 40 else ""
        is_true = bool(_COMMIT.fullmatch(commit)) and (repository / "snapshots" / commit).is_dir()
    else:
        is_true = source.lstat().st_size == 0 and (repository / "snapshots" / rest.partition("/")[0]).is_dir()
    return source if is_true else None


def _is_bytecode_of_a_library(path: Path, changes: Changes) -> bool:
    """Without these, every trace would compile a library that was installed with no bytecode."""
    module = path.parent.parent / f"{path.name.partition('.')[0]}.py"
    is_bytecode = path.parent.name == "__pycache__" and path.suffix == ".pyc" and is_installed(str(path))
    return is_bytecode and module not in changes and module.is_file()


def _keep_compiled_graphs(changes: Changes) -> Changes:
    """Returns the changes outside memplan's own cache of those."""
    home = Path(os.path.realpath(compiler_folder()))
    for path, source in changes.items() if home / COMPILER_WAS_TIMED not in changes else ():
        is_graph = any(path.is_relative_to(home / part) for part in ("fxgraph", "aotautograd"))
        if is_graph and isinstance(source, Path) and source.is_file() and not path.name.startswith("."):
            with contextlib.suppress(OSError):
                publish(source, path)
    return {path: change for path, change in changes.items() if not path.is_relative_to(home)}


def share_downloads(folder: JobFolder, changes: Changes, on_failure: Callable[[str], None]) -> Changes:
    """Returns the changes that are no part of a cache."""
    finished = {Path(event.path): event for event in folder.events() if isinstance(event, Downloaded)}
    hub = {path: _HUB_ORDER.index(found[2]) for path in changes if (found := _HUB_ENTRY.fullmatch(str(path)))}
    changes = _keep_compiled_graphs(changes)
    rest = dict(changes)
    for path in sorted(changes, key=lambda path: hub.get(path, -1)):
        if not isinstance(source := changes[path], Path) or os.path.lexists(path):
            continue
        if _is_bytecode_of_a_library(path, changes):
            with contextlib.suppress(OSError):
                publish(source, path)
            continue
        try:
            status = source.lstat()
            if finished.get(path) == Downloaded(str(path), status.st_size, status.st_mtime_ns):
                publish(source, path)
            elif path in hub and (contents := _from_hub(path, source, changes)):
                publish(contents, path)
            else:
                continue
        except FileExistsError:
            pass
        except OSError as error:
            on_failure(f"The download {path} could not be kept: {error.strerror}.")
        del rest[path]
    return rest
