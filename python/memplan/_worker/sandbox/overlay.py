"""A view of the file system in which the script can save, replace and delete, while real files stay as they are."""

from __future__ import annotations

import errno
import os
import posix
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FrameType

_CHECKPOINT_SUFFIXES = {"pt", "pth", "ckpt", "safetensors", "distcp"}
# Whatever is written inside a function of one of these names is part of a checkpoint.
_SAVING_FUNCTIONS = {
    "save_pretrained", "save_checkpoint", "_save_checkpoint", "save_model", "save_state", "_save_state_dict",
}  # fmt: skip
_MAX_LINKS = 40
_DESCRIPTOR = re.compile(r"/proc/self/fd/\d+")


def _mode(path: str) -> int:
    try:
        return posix.lstat(path).st_mode
    except (OSError, ValueError):
        return 0


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def _is_saving() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name not in _SAVING_FUNCTIONS:
        frame = frame.f_back
    return frame is not None


def _download_caches() -> list[str]:
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    hugging_face = os.environ.get("HF_HOME", f"{cache}/huggingface")
    torch_home = os.environ.get("TORCH_HOME", f"{cache}/torch")
    named = (os.environ.get(name) for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE"))
    return [
        *(f"{hugging_face}/{part}" for part in ("hub", "datasets", "modules")),
        f"{torch_home}/hub",
        *filter(None, named),
    ]


class Overlay:
    """Maps the paths that the script uses to real ones. Its methods take absolute paths.

    A *slot* is a name in a real folder. `_slots` says what stands in a slot in place of the real entry: a file in
    the scratch folder, a real file that the script believes it moved there, or nothing.
    """

    def __init__(self, scratch: Path, folder_journal: Path) -> None:
        self.on_divert: Callable[[], None] = lambda: None
        self._scratch = str(scratch)
        self._missing = f"{scratch}/missing/entry"
        self._folder_journal = str(folder_journal)
        self._unguarded = [str(scratch.parent), "/proc", "/sys", *map(os.path.realpath, _download_caches())]
        self._slots: dict[str, str] = {}
        self._created: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not self._slots

    def _walk(self, path: str, follow: bool) -> tuple[str, str]:
        """A path's slot, and the real entry that stands in it."""
        start = "/"
        # An open descriptor already stands for a real entry, whatever has moved above it.
        if (opened := _DESCRIPTOR.match(path)) and _mode(opened[0]) and _mode(real := posix.readlink(opened[0])):
            start, path = real, path[opened.end() :]
        pending, visited, links = path.split("/")[::-1], [(start, start)], 0
        while pending:
            name = pending.pop()
            if name == ".." and len(visited) > 1:
                visited.pop()
            elif name not in ("", ".", ".."):
                slot = f"{visited[-1][1].rstrip('/')}/{name}"
                entry = self._slots.get(slot, slot)
                # The links in /proc lead to pipes and deleted files, which have no path.
                if (follow or pending) and stat.S_ISLNK(_mode(entry)) and not entry.startswith("/proc/"):
                    if (links := links + 1) > _MAX_LINKS:
                        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
                    target = posix.readlink(entry)
                    pending += target.split("/")[::-1]
                    del visited[1 if target.startswith("/") else len(visited) :]
                else:
                    visited.append((slot, entry))
        return visited[-1]

    def resolve(self, path: str, follow: bool = True) -> str:
        return self._walk(path, follow)[1]

    def _is_unguarded(self, entry: str) -> bool:
        return any(_is_within(entry, folder) for folder in self._unguarded) or "/__pycache__/" in entry

    def _is_disposable(self, entry: str) -> bool:
        """Whether nothing of the user's is lost if this real entry changes."""
        if self._is_unguarded(entry):
            return True
        return any(str(path) in self._created for path in (entry, *Path(entry).parents))

    def _is_protected(self, entry: str) -> bool:
        mode = _mode(entry)
        return (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)) and not self._is_disposable(entry)

    def _needs_diverting(self, slot: str) -> bool:
        """Whether something new in this slot must stay out of the real folder."""
        if slot in self._slots or self._is_protected(slot):
            return True
        is_checkpoint = not _CHECKPOINT_SUFFIXES.isdisjoint(os.path.basename(slot).split(".")[1:]) or _is_saving()
        return is_checkpoint and not self._is_unguarded(slot)

    def _fresh(self, slot: str) -> str:
        """Points a slot at a new path in the scratch folder."""
        if not stat.S_ISDIR(_mode(os.path.dirname(slot))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), slot)
        self._slots[slot] = os.path.join(tempfile.mkdtemp(dir=self._scratch), os.path.basename(slot))
        return self._slots[slot]

    def divert(self, path: str) -> str:
        """Where to write a checkpoint that the script means to put at `path`."""
        slot, entry = self._walk(path, follow=True)
        mode = _mode(entry)
        if (mode and not stat.S_ISREG(mode)) or (entry != self._missing and _is_within(entry, self._scratch)):
            return entry
        self.on_divert()
        if mode and entry in self._created:
            posix.unlink(entry)
        return self._fresh(slot)

    def for_writing(self, path: str, flags: int) -> str:
        slot, entry = self._walk(path, follow=True)
        if _mode(entry):
            replaces = flags & os.O_TRUNC and not flags & os.O_EXCL
            return self.divert(path) if replaces and self._is_protected(entry) else entry
        if flags & os.O_CREAT:
            if self._needs_diverting(slot):
                return self.divert(path)
            self._created.add(entry)
        return entry

    def for_linking(self, path: str, source: str) -> str:
        slot, entry = self._walk(path, follow=False)
        if _mode(entry):
            return entry
        if self._needs_diverting(slot) or self.is_diverted(source):
            return self._fresh(slot)
        self._created.add(entry)
        return entry

    def is_diverted(self, path: str) -> bool:
        return _is_within(self.resolve(path), self._scratch)

    def make_folder(self, path: str, mode: int) -> None:
        slot, entry = self._walk(path, follow=False)
        posix.mkdir(self._fresh(slot) if entry == self._missing else entry, mode)
        if entry != self._missing:
            self._note_folder(entry)

    def _note_folder(self, entry: str) -> None:
        if not self._is_unguarded(entry):
            self._created.add(entry)
            journal = posix.open(self._folder_journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            posix.write(journal, os.fsencode(entry) + b"\0")
            posix.close(journal)

    def has_changes_in(self, folder: str) -> bool:
        return any(slot.startswith(folder + "/") for slot in list(self._slots))

    def list_folder(self, path: str) -> list[str]:
        folder = self.resolve(path)
        names = dict.fromkeys(posix.listdir(folder), True)
        for slot, entry in list(self._slots.items()):
            if os.path.dirname(slot) == folder:
                names[os.path.basename(slot)] = bool(_mode(entry))
        return [name for name, present in names.items() if present]

    def remove(self, path: str, is_folder: bool) -> None:
        slot, entry = self._walk(path, follow=False)
        if stat.S_ISDIR(posix.lstat(entry).st_mode) != is_folder:
            problem = errno.ENOTDIR if is_folder else errno.EISDIR
            raise OSError(problem, os.strerror(problem), path)
        if is_folder and self.list_folder(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        if self._is_protected(entry):
            self.on_divert()
        elif not (is_folder and self.has_changes_in(entry)):
            (posix.rmdir if is_folder else posix.unlink)(entry)
        if slot in self._slots or _mode(slot):
            self._slots[slot] = self._missing

    def rename(self, source: str, destination: str) -> None:
        from_slot, entry = self._walk(source, follow=False)
        to_slot, replaced = self._walk(destination, follow=False)
        mode = posix.lstat(entry).st_mode
        if from_slot == to_slot:
            return
        is_ours = from_slot == entry and not self._is_protected(entry)
        untouched = not self.has_changes_in(entry) and not self.has_changes_in(replaced)
        if stat.S_ISDIR(mode) and any(self.resolve(str(above)) == entry for above in Path(destination).parents):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), source)
        if is_ours and untouched and not self._needs_diverting(to_slot):
            posix.rename(entry, to_slot)
            (self._note_folder if stat.S_ISDIR(mode) else self._created.add)(to_slot)
            return
        if _mode(replaced):
            self.remove(destination, is_folder=stat.S_ISDIR(mode))
        self.on_divert()
        scratch = self._fresh(to_slot)
        if is_ours and stat.S_ISREG(mode):
            shutil.copyfile(entry, scratch)
            posix.unlink(entry)
        else:
            self._slots[to_slot] = entry
            self._slots[from_slot] = self._missing
