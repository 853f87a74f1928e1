"""Lists what a traced program wrote, and for `--keep-files` applies the part of it that can do no harm."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path

from memplan._base.errors import BadInput
from memplan._base.text import printable
from memplan._formats.report import FileChange, WrittenFile
from memplan._tracing.changes import Changes, Deleted, Reused
from memplan._tracing.publishing import publish

# Bytecode, shared memory, and the housekeeping of the Hub's cache.
_NOISE = re.compile(
    r"/__pycache__(/|$)|^/dev/shm/(sem\.|torch_|psm_|__KMP|cuda)|/\.locks/|/CACHEDIR\.TAG$|/huggingface/xet/"
    r"|/blobs/([0-9a-f]{2}/[0-9a-f]{64}|\.huggingface|[^/]*\.incomplete$)|--[^/]*/(trees|\.no_exist)/"
)
_TEMPORARY = re.compile(r"(tmp\w{8}|pymp-\w+|torchinductor_\w+|torch-shm-dir-\w+)\b")
_CHECKPOINT_SUFFIXES = {".pt", ".pth", ".ckpt", ".safetensors", ".distcp"}
# What torch.save (new and old), TorchScript and safetensors put at the start of a file.
_CHECKPOINT_START = re.compile(rb"PK\x03\x04.{0,400}/(data\.pkl|data/0)|\x80.\x8a\nl\xfc\x9cF|.{4}\0{4}\{\"", re.DOTALL)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+", re.IGNORECASE)
_PIECE = 1 << 20


def _is_noise(path: Path) -> bool:
    in_temporary = os.path.relpath(path, os.path.realpath(tempfile.gettempdir()))
    # The user may well be working in a temporary folder.
    is_temporary = _TEMPORARY.match(in_temporary) and not os.path.lexists(
        Path(tempfile.gettempdir(), in_temporary.partition("/")[0])
    )
    return bool(_NOISE.search(str(path)) or is_temporary or in_temporary.startswith("torchinductor_"))


def _begins_with(source: Path, real: Path) -> bool:
    with source.open("rb") as new, real.open("rb") as old:
        return all(new.read(len(piece)) == piece for piece in iter(lambda: old.read(_PIECE), b""))


def _change_of(path: Path, source: Path | Deleted | Reused) -> FileChange | None:
    """None if the file was only opened for writing."""
    if isinstance(source, Deleted):
        return "deleted"
    if not os.path.lexists(path):
        return "created"
    if isinstance(source, Reused) or path.is_symlink() or source.is_symlink() or not path.is_file():
        return "changed"
    new, old = source.stat(), path.stat()
    if (new.st_size, new.st_mtime_ns, new.st_mode) == (old.st_size, old.st_mtime_ns, old.st_mode):
        return None
    try:
        return "appended" if new.st_size > old.st_size and _begins_with(source, path) else "changed"
    except OSError:
        return "changed"


def _is_checkpoint(path: Path, source: Path | Deleted | Reused) -> bool:
    if not _CHECKPOINT_SUFFIXES.isdisjoint(path.suffixes):
        return True
    if not isinstance(source, Path) or source.is_symlink():
        return False
    with source.open("rb") as file:
        return _CHECKPOINT_START.match(file.read(512)) is not None


def _withheld(changes: Changes) -> set[Path]:
    """Checkpoints, and the new folders that they make look like one. A script would try to resume from those."""
    found = {path for path, source in changes.items() if _is_checkpoint(path, source)}
    folders = {folder for path in found for folder in path.parents if _CHECKPOINT_FOLDER.search(folder.name)}
    models = {path.parent for path in changes if path.name in ("config.json", "adapter_config.json")}
    folders |= models & {path.parent for path in found}
    return found | {folder for folder in folders if not folder.exists()}


def _keep(path: Path, source: Path, change: FileChange, withheld: set[Path]) -> bool:
    target = Path(os.path.normpath(path.parent / os.readlink(source))) if source.is_symlink() else path
    if not withheld.isdisjoint((path, *path.parents, target, *target.parents)):
        return False
    # The program may have put a folder where there is really a file or a link, which has to stay.
    if any(os.path.lexists(above) and (above.is_symlink() or not above.is_dir()) for above in path.parents):
        return False
    try:
        if change == "created":
            publish(source, path)
        elif change == "appended":
            with source.open("rb") as new, path.open("ab") as real:
                new.seek(real.tell())
                real.writelines(iter(lambda: new.read(_PIECE), b""))
    except OSError as error:
        raise BadInput(f"cannot keep {printable(str(path))}: {error.strerror}") from None
    return change in ("created", "appended")


def list_written(changes: Changes, keep: bool) -> list[WrittenFile]:
    changes = {path: source for path, source in sorted(changes.items()) if not _is_noise(path)}
    withheld = _withheld(changes) if keep else set()
    files = []
    for path, source in changes.items():
        if change := _change_of(path, source):
            is_kept = keep and isinstance(source, Path) and _keep(path, source, change, withheld)
            files.append(WrittenFile(path=printable(str(path)), change=change, kept=is_kept))
    return files
