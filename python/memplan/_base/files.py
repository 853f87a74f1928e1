"""Reading and writing memplan's own files."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from memplan._base.errors import BadInput

T = TypeVar("T")


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def check_writable(path: Path) -> None:
    """Raises if the file cannot be written, so that a command fails before a long trace and not after it."""
    folder = Path(os.path.realpath(path)).parent
    if path.is_dir():
        raise BadInput(f"cannot write {path}: it is a folder")
    if not _is_stream(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise BadInput(f"cannot write {path}: {folder} is not a folder that you can write to")


def write_atomically(path: Path, data: bytes) -> None:
    """Writes beside the file and renames, so that a reader sees the old contents or the new, never a part."""
    try:
        if _is_stream(path):
            path.write_bytes(data)
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".memplan-{secrets.token_hex(8)}.tmp")
        try:
            with draft.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from error


def write_json(path: Path, fields: object) -> None:
    write_atomically(path, (json.dumps(fields, indent=2) + "\n").encode())


def read_limited(path: Path, limit: int) -> bytes:
    too_large = BadInput(f"{path} is larger than the limit of {limit >> 20} MiB")
    try:
        size = path.stat().st_size
        if size > limit:
            raise too_large
        with path.open("rb") as file:
            data = file.read() if size else file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit:
        raise too_large
    return data


def decode_text(data: bytes) -> str:
    """Reads UTF-8, or the UTF-16 that PowerShell writes."""
    return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace")


def read_json(path: Path, limit: int) -> object:
    text = decode_text(read_limited(path, limit))
    try:
        return json.loads(text)
    except RecursionError:
        raise BadInput(f"cannot read {path}: it nests too deeply") from None
    except ValueError as error:
        raise BadInput(f"cannot read {path} as JSON: {error}") from None


def load_json(path: Path, limit: int, interpret: Callable[[Any], T]) -> T:
    """Reads a file and gives its JSON to `interpret`, whose errors are raised with the file's name added."""
    fields = read_json(path, limit)
    try:
        return interpret(fields)
    except BadInput as error:
        raise BadInput(f"cannot read {path}: {error}") from None
