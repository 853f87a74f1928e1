"""A private view that needs nothing from the kernel: a map from the paths that the program uses to real ones."""

from __future__ import annotations

import errno
import os
import posix
import re
import stat
import threading
from pathlib import Path

from memplan._base.folders import copy_with_holes, is_within
from memplan._formats.job_folder import JobFolder
from memplan._formats.views import Diverted
from memplan._worker.sandbox.view import View, mode_of

_MAX_LINKS = 40
_DESCRIPTOR = re.compile(r"/proc/self/fd/\d+")


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay(View):
    """Its methods take absolute paths.

    A *slot* is a name in a real folder. `_slots` says what stands in a slot in place of the real entry: something
    in the job's folder, a real file that the program believes it moved there, or nothing. The slots are kept in the
    job's journal, so that all of its processes see the same files.
    """

    def __init__(self, folder: JobFolder) -> None:
        self._use(folder)
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _use(self, folder: JobFolder) -> None:
        self.folder = folder
        self._own, self._journal, self._written = str(folder.path), str(folder.journal), str(folder.written)
        self._missing = f"{self._own}/missing/entry"
        self.temporary = f"{self._own}/tmp"
        self._slots: dict[str, str] = {}
        self._read_up_to = 0
        self._has_ended = False

    def end(self) -> None:
        """Shows the real files again, until the next `begin`."""
        self._catch_up()
        self._slots, self._has_ended = {}, True

    def begin(self, folder: JobFolder, start: JobFolder | None) -> None:
        """Starts a new view. What was written in `start`'s is there, and is guarded as a real file is."""
        self._use(folder)
        for made in (self._written, self.temporary):
            if not mode_of(made):
                posix.mkdir(made)
        for event in start.events() if start else ():
            if isinstance(event, Diverted):
                folder.record(event)
        # For native code and other programs. A TMPDIR of the user's stays, since the data may be there.
        if "TMPDIR" not in os.environ:
            os.putenv("TMPDIR", self.temporary)

    def _catch_up(self) -> None:
        try:
            if posix.stat(self._journal).st_size == self._read_up_to:
                return
        except FileNotFoundError:
            return
        with self._lock:
            events, read_up_to = self.folder.events_after(self._read_up_to)
            self._slots.update((e.slot, e.entry or self._missing) for e in events if isinstance(e, Diverted))
            self._read_up_to = read_up_to

    def _put(self, slot: str, entry: str | None) -> None:
        self.folder.record(Diverted(slot, entry))
        self._catch_up()

    @property
    def is_empty(self) -> bool:
        self._catch_up()
        return not self._slots

    def _walk(self, path: str, follow: bool) -> tuple[str, str]:
        """A path's slot, and the real entry that stands in it."""
        self._catch_up()
        start = "/"
        # An open descriptor already stands for a real entry, whatever has moved above it.
        if (opened := _DESCRIPTOR.match(path)) and mode_of(opened[0]) and mode_of(real := posix.readlink(opened[0])):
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
                if (follow or pending) and stat.S_ISLNK(mode_of(entry)) and not entry.startswith("/proc/"):
                    if (links := links + 1) > _MAX_LINKS:
                        raise _error(errno.ELOOP, path)
                    target = posix.readlink(entry)
                    pending += target.split("/")[::-1]
                    del visited[1 if target.startswith("/") else len(visited) :]
                else:
                    visited.append((slot, entry))
        return visited[-1]

    def resolve(self, path: str, follow: bool = True) -> str:
        return self._walk(path, follow)[1]

    def path_of(self, entry: str) -> str:
        """The path at which the program sees a real folder."""
        self._catch_up()
        slots = {each: slot for slot, each in list(self._slots.items())}
        folder, names = entry, list[str]()
        while folder != "/":
            folder, name = os.path.split(slots.pop(folder, folder))
            names.append(name)
        return "/" + "/".join(reversed(names))

    def is_guarded(self, entry: str) -> bool:
        return not (self._has_ended or is_within(entry, self._own) or entry.startswith(("/proc/", "/sys/")))

    def _room_for(self, slot: str) -> str:
        """A new path in the job's folder, with the slot's own name."""
        if not stat.S_ISDIR(mode := mode_of(os.path.dirname(slot))):
            raise _error(errno.ENOTDIR if mode else errno.ENOENT, slot)
        posix.mkdir(room := f"{self._written}/{os.urandom(8).hex()}")
        return f"{room}/{os.path.basename(slot)}"

    def for_making(self, path: str, follow: bool = False) -> str:
        """Where to make a new file, folder or link. If the name is taken, the call then fails as it should."""
        slot, entry = self._walk(path, follow)
        if mode_of(entry) or not (slot in self._slots or self.is_guarded(slot)):
            return entry
        # The slot has its room already. If two processes make the same name there, only one succeeds.
        if entry != self._missing and not self.is_guarded(entry):
            return entry
        self._put(slot, self._room_for(slot))
        return self._slots[slot]

    def for_editing(self, path: str, keep_contents: bool = True, follow: bool = True) -> str:
        """Where to change an existing file. A real one is copied first."""
        slot, entry = self._walk(path, follow)
        if not stat.S_ISREG(mode_of(entry)) or not self.is_guarded(entry):
            return entry
        status, copy = posix.stat(entry), self._room_for(slot)
        posix.close(posix.open(copy, os.O_CREAT | os.O_WRONLY, 0o600))
        if keep_contents:
            copy_with_holes(path, copy)
            posix.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        posix.chmod(copy, stat.S_IMODE(status.st_mode))
        self._put(slot, copy)
        return copy

    def for_writing(self, path: str, flags: int) -> str:
        """What to open with these flags."""
        entry = self.resolve(path)
        if not mode_of(entry):
            return self.for_making(path, follow=True) if flags & os.O_CREAT else entry
        if flags & os.O_EXCL and flags & os.O_CREAT:
            return entry
        return self.for_editing(path, keep_contents=not flags & os.O_TRUNC)

    def for_replacing(self, path: str) -> str:
        slot, entry = self._walk(path, follow=True)
        if stat.S_ISREG(mode_of(entry)):
            self._remove(slot, entry)
        return self.for_making(path, follow=True)

    def has_changes_in(self, folder: str) -> bool:
        return any(slot.startswith(folder.rstrip("/") + "/") for slot in list(self._slots))

    def list_folder(self, path: str) -> list[str]:
        folder = self.resolve(path)
        names = dict.fromkeys(posix.listdir(folder), True)
        for slot, entry in list(self._slots.items()):
            if os.path.dirname(slot) == folder:
                names[os.path.basename(slot)] = bool(mode_of(entry))
        return [name for name, present in names.items() if present]

    def _remove(self, slot: str, entry: str) -> None:
        is_folder = stat.S_ISDIR(mode_of(entry))
        if not self.is_guarded(entry) and not (is_folder and self.has_changes_in(entry)):
            (posix.rmdir if is_folder else posix.unlink)(entry)
        if slot in self._slots or mode_of(slot):
            self._put(slot, None)

    def remove(self, path: str, is_folder: bool) -> None:
        slot, entry = self._walk(path, follow=False)
        if not mode_of(entry):
            raise _error(errno.ENOENT, path)
        if stat.S_ISDIR(mode_of(entry)) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR, path)
        if is_folder and self.list_folder(path):
            raise _error(errno.ENOTEMPTY, path)
        self._remove(slot, entry)

    def rename(self, source: str, destination: str) -> None:
        from_slot, entry = self._walk(source, follow=False)
        to_slot, replaced = self._walk(destination, follow=False)
        if not (mode := mode_of(entry)):
            raise _error(errno.ENOENT, source)
        if from_slot == to_slot:
            return
        if stat.S_ISDIR(mode) and any(self.resolve(str(above)) == entry for above in Path(destination).parents):
            raise _error(errno.EINVAL, source)
        if mode_of(replaced):
            self.remove(destination, is_folder=stat.S_ISDIR(mode))
        target = self.for_making(destination)
        if self.is_guarded(entry):
            if not stat.S_ISDIR(mode_of(os.path.dirname(to_slot))):
                raise _error(errno.ENOENT, destination)
            self._put(to_slot, entry)
        else:
            # The slots inside a folder are named by its real path, so they have to move with it.
            inside = [(slot, each) for slot, each in list(self._slots.items()) if slot.startswith(entry + "/")]
            posix.rename(entry, target)
            for slot, each in inside:
                self._put(target + slot.removeprefix(entry), None if each == self._missing else each)
                self._put(slot, None)
        if from_slot in self._slots or mode_of(from_slot):
            self._put(from_slot, None)
