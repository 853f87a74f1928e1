"""What adapters know of the sandbox."""

from __future__ import annotations

import os
import posix
import stat

from memplan._formats.job_folder import JobFolder


def absolute(path: object, dir_fd: int | None = None) -> str:
    """Unlike os.path.abspath, it leaves '..' as it is, since the name before it may be a link."""
    if isinstance(path, int):
        return f"/proc/self/fd/{path}"
    name = os.fsdecode(path)  # type: ignore[arg-type]
    if not name:
        raise FileNotFoundError(2, os.strerror(2), name)
    return name if name.startswith("/") else f"{os.getcwd() if dir_fd is None else absolute(dir_fd)}/{name}"


def mode_of(entry: str) -> int:
    """The type and permissions of a real entry, or 0 if there is none."""
    try:
        return posix.lstat(entry).st_mode
    except (OSError, ValueError):
        return 0


class View:
    """Gives native code the real path behind one of the program's. Under a namespace, that is the same path."""

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder

    def resolve(self, path: str) -> str:
        """Where to read the file that the program sees at this absolute path."""
        return path

    def for_replacing(self, path: str) -> str:
        """Where to write a whole new file that the program is to see at this absolute path."""
        # A checkpoint that was loaded is still mapped. Cutting it short would crash whatever reads its tensors.
        if not path.startswith(("/dev/", "/proc/")) and stat.S_ISREG(mode_of(real := os.path.realpath(path))):
            posix.unlink(real)
        return path
