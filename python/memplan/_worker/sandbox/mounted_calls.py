"""Hides from a program the one way in which a namespace's view differs from a disk: some renames fail with EXDEV.

In a user namespace, overlayfs does not rename a folder that existed before, and one disk becomes several mounts.
"""

from __future__ import annotations

import errno
import os
import posix
import shutil
import stat
from typing import Any

from memplan._base.folders import copy_with_holes
from memplan._base.patching import Function, wrap
from memplan._worker.sandbox.overlay_calls import keep_capabilities_of_os
from memplan._worker.sandbox.view import absolute, mode_of


def _move_piecemeal(source: str, destination: str) -> None:
    mode = posix.lstat(source).st_mode
    if mode_of(destination):
        (posix.rmdir if stat.S_ISDIR(mode) else posix.unlink)(destination)
    if stat.S_ISDIR(mode):
        posix.mkdir(destination)
        for name in posix.listdir(source):
            os.rename(f"{source}/{name}", f"{destination}/{name}")
    elif stat.S_ISLNK(mode):
        posix.symlink(posix.readlink(source), destination)
    else:
        copy_with_holes(source, destination)
    shutil.copystat(source, destination, follow_symlinks=False)
    (posix.rmdir if stat.S_ISDIR(mode) else posix.unlink)(source)


def _rename(original: Function, src: Any, dst: Any, **folders: Any) -> None:
    try:
        original(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move_piecemeal(absolute(src, folders.get("src_dir_fd")), absolute(dst, folders.get("dst_dir_fd")))


def install() -> None:
    for name in ("rename", "replace"):
        wrap(os, name)(_rename)
    keep_capabilities_of_os()
