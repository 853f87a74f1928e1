"""The one way in which a file gets from a private view to a real folder: whole, and under a name that was free."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from pathlib import Path

from memplan._base.folders import copy_with_holes


def publish(source: Path, path: Path) -> None:
    """Raises FileExistsError if the name is taken, even if another process took it a moment ago."""
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        path.symlink_to(os.readlink(source))
        return
    draft = path.with_name(f".memplan-{secrets.token_hex(8)}.tmp")
    try:
        copy_with_holes(source, draft)
        shutil.copymode(source, draft)
        try:
            # Unlike a rename, a link never replaces anything.
            os.link(draft, path)
        except OSError:
            if os.path.lexists(path):
                raise
            # This file system has no links.
            draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
