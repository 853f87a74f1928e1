"""A private view from the kernel: a read-only copy of the mount tree, with overlayfs on top wherever one can write.

Whatever gets no overlay stays read-only, so a gap makes a write fail and harms nothing. The mounts exist only in the
worker's own mount namespace, and end with it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import stat
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from memplan._base.folders import copy_with_holes, is_within
from memplan._formats.job_folder import JobFolder
from memplan._formats.views import Layer
from memplan._worker.sandbox.system_calls import call
from memplan._worker.sandbox.view import mode_of

# From linux/sched.h, linux/mount.h and linux/fcntl.h.
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE, _SLAVE = 1 << 12, 1 << 14, 1 << 17, 1 << 18, 1 << 19
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY, _DETACH = 442, -100, 0x8000, 1, 2
_CAPABILITY_VERSION = 0x20080522

_NO_FILES = {"autofs", "devpts", "devtmpfs", "hugetlbfs", "mqueue", "nsfs", "rpc_pipefs"}


def _set_propagation(path: str, kind: int) -> None:
    call("mount", None, path, None, kind, None)


def _unshare(as_user: bool) -> None:
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NEW_MOUNTS | (_NEW_USER if as_user else 0))
    if as_user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    # The machine's new mounts still arrive here, for the warm worker's later jobs. None of ours goes out.
    _set_propagation("/", _RECURSIVE | _SLAVE)


def unshare(as_user: bool) -> bool:
    """Gives this process its own mounts, and returns whether the kernel allows that."""
    # A child tries first. Some kernels grant the namespace and then deny its use, and there is no way back out.
    if (child := os.fork()) == 0:
        try:
            _unshare(as_user)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        return False
    _unshare(as_user)
    return True


def _likely_places() -> list[str]:
    """Folders that a program is likely to write to. The first three must be writable for the view to be of use."""
    named = [word.rpartition("=")[2] for word in (*os.environ.values(), *sys.argv)]
    places = [os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), *(w for w in named if w.startswith("/"))]
    return [os.path.realpath(place) for place in places]


def detach() -> None:
    """Stops the machine's new mounts from arriving, since they would be writable."""
    # Looking at a folder has an automounter mount it now, which it could not do later.
    for place in _likely_places():
        mode_of(f"{place}/.")
    call("unshare", _NEW_MOUNTS)
    _set_propagation("/", _RECURSIVE | _PRIVATE)


def _mounts() -> dict[str, str]:
    """The type of the file system at each mount point."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        found[os.fsdecode(point)] = fields[fields.index(b"-") + 1].decode()
    return found


def _sockets() -> set[str]:
    with contextlib.suppress(OSError):
        rows = [line.split(None, 7) for line in Path("/proc/net/unix").read_bytes().splitlines()]
        return {os.path.realpath(os.fsdecode(row[7])) for row in rows if len(row) == 8 and row[7].startswith(b"/")}
    return set()


def _copy_written(source: str, destination: str) -> None:
    if stat.S_ISREG(mode := mode_of(source)):
        copy_with_holes(source, destination)
        shutil.copystat(source, destination)
    elif stat.S_ISCHR(mode):
        # This is how overlayfs marks a deletion.
        os.mknod(destination, mode, 0)


class _Builder:
    def __init__(self, folder: JobFolder, start: JobFolder | None, as_user: bool) -> None:
        self._folder, self._start, self._as_user = folder, start, as_user
        self.root = str(folder.path / "root")
        self._mounts = {"/dev/shm": "tmpfs"} | _mounts()
        self._places = _likely_places()
        self.layers: list[Layer] = []

    def _bind(self, path: str, is_writable: bool = False) -> None:
        call("mount", path, self.root + path, None, _BIND | _RECURSIVE, None)
        if not is_writable:
            attributes = struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
            call("syscall", _MOUNT_SETATTR, _AT_CWD, self.root + path, _AT_RECURSIVE, attributes, len(attributes))

    def _mounts_in(self, path: str) -> list[str]:
        """The outermost mount points below a folder."""
        below = {point for point in self._mounts if point != path and is_within(point, path)}
        return sorted(p for p in below if below.isdisjoint(map(str, Path(p).parents)) and mode_of(p))

    def _make_upper(self, path: str, upper: Path) -> None:
        if self._start and (earlier := self._start.written / upper.name).exists():

            def shared_already(folder: str, names: list[str]) -> list[str]:
                real = Path(path, os.path.relpath(folder, earlier))
                return [name for name in names if real.name == "__pycache__" and (real / name).exists()]

            shutil.copytree(earlier, upper, symlinks=True, ignore=shared_already, copy_function=_copy_written)
            return
        # In a user namespace, overlayfs cannot copy another owner's folder up. So the likely ones are made now.
        inside = [Path(place) for place in self._places if self._as_user and is_within(place, path)]
        above = {each for place in inside for each in (place, *place.parents) if is_within(str(each), path)}
        folders = sorted(each for each in {Path(path), *above} if stat.S_ISDIR(mode_of(str(each))))
        for each in folders:
            (upper / each.relative_to(path)).mkdir(parents=True, exist_ok=True)
        for each in folders:
            mode = stat.S_IMODE(each.stat().st_mode) | 0o700 if os.access(each, os.W_OK) else 0o555
            (upper / each.relative_to(path)).chmod(mode)

    def _overlay(self, path: str) -> bool:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
        upper, work = self._folder.written / name, self._folder.path / "work" / name
        # With `metacopy`, a file is not copied to be renamed. With `volatile`, nothing waits for the disk.
        features = "userxattr" if self._as_user else "redirect_dir=on,metacopy=on"
        try:
            with contextlib.ExitStack() as stack:
                self._make_upper(path, upper)
                work.mkdir(parents=True)
                # By descriptor, since the options have no way to quote every character of a name.
                opened = []
                for layer in (path, upper, work):
                    opened.append(os.open(layer, os.O_PATH))
                    stack.callback(os.close, opened[-1])
                layers = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(*opened)
                call("mount", "overlay", self.root + path, "overlay", 0, f"{layers},{features},index=off,volatile")
        except OSError:
            return False
        self.layers.append(Layer(path, str(upper)))
        return True

    def _cover(self, path: str) -> None:
        """Makes a folder of the view writable, with all that is below it."""
        if path in ("/proc", "/sys") or not stat.S_ISDIR(mode_of(path)) or is_within(path, str(self._folder.path)):
            return
        inner = self._mounts_in(path)
        holds_files = path != "/dev" and self._mounts.get(path) not in _NO_FILES
        with contextlib.suppress(OSError):
            if holds_files and not os.statvfs(path).f_flag & os.ST_RDONLY:
                if inner and self._as_user:
                    # In a user namespace, a folder with mounts below it cannot be a layer. Its subfolders can.
                    inner = sorted(entry.path for entry in os.scandir(path))
                elif self._overlay(path):
                    for point in inner:
                        self._bind(point)
        for point in inner:
            self._cover(point)

    def _check(self) -> None:
        for place in (*self._places[:3], "/dev/shm"):
            if os.access(place, os.W_OK) and not os.access(self.root + place, os.W_OK):
                raise OSError(f"overlayfs cannot cover {place}")
        if self._as_user and os.access(".", os.W_OK) and os.stat(".").st_gid != os.getegid():
            raise OSError("overlayfs cannot copy the files of another group")

    def build(self) -> None:
        os.makedirs(self.root)
        self._bind("/")
        try:
            # The view lies inside the tree that it shows. This keeps later binds from copying it into itself.
            _set_propagation(self.root, _UNBINDABLE)
            self._cover("/")
            # A socket cannot be reached through an overlay, and the program may need a database's or a driver's.
            for socket in _sockets():
                if stat.S_ISSOCK(mode_of(socket)):
                    with contextlib.suppress(OSError):
                        self._bind(socket)
            self._bind("/proc", is_writable=True)
            self._bind(str(self._folder.path), is_writable=True)
            self._check()
        except OSError:
            _unmount(self.root)
            raise


def _unmount(root: str) -> None:
    while os.path.exists(f"{root}/proc"):
        call("umount2", root, _DETACH)


def mount_view(folder: JobFolder, start: JobFolder | None, as_user: bool) -> Path:
    """Returns the view's root. Raises OSError if the kernel or the file systems cannot give a usable one."""
    builder = _Builder(folder, start, as_user)
    builder.build()
    for layer in builder.layers:
        folder.record(layer)
    return Path(builder.root)


def change_root(root: Path) -> None:
    here = os.getcwd()
    os.chroot(root)
    os.chdir(here)


@contextlib.contextmanager
def inside(root: Path) -> Iterator[None]:
    here, outside = os.getcwd(), os.open("/", os.O_RDONLY)
    change_root(root)
    try:
        yield
    finally:
        os.fchdir(outside)
        os.close(outside)
        os.chroot(".")
        os.chdir(here)
        _unmount(str(root))


def drop_capabilities() -> None:
    """A user namespace came with root's powers over the user's own files, which a real run would not have."""
    call("capset", struct.pack("=Ii", _CAPABILITY_VERSION, 0), bytes(24))
