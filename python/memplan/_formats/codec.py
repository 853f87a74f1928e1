"""Reads and writes the typed values, with errors that name the field at fault."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import msgspec

from memplan._base.errors import BadInput
from memplan._base.files import load_json, write_json
from memplan._base.text import printable

# JSON as `json.loads` gives it: for the public `to_dict()` methods, and for other programs' files.
JsonObject: TypeAlias = dict[str, Any]
T = TypeVar("T")

_LONGEST_MESSAGE = 300


class Document(msgspec.Struct, frozen=True, kw_only=True):
    """A value that is a whole JSON file."""

    KIND: ClassVar[str]  # what messages call it
    TELLTALE: ClassVar[str]  # a field that memplan's other kinds of file lack
    MAX_BYTES: ClassVar[int] = 64 << 20

    format: Literal[1] = 1


D = TypeVar("D", bound=Document)


def to_json(value: object) -> JsonObject:
    fields: JsonObject = msgspec.to_builtins(value)
    return fields


def convert(fields: object, kind: type[T], name: str) -> T:
    """Checks JSON against a declaration. In the error, `name` begins the field's path, as in `plan.cap`."""
    try:
        return msgspec.convert(fields, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem, _, path = str(error).partition(" - at `$")
        message = f"{name}{path.removesuffix('`')}: {problem[:1].lower()}{problem[1:]}"
        raise BadInput(printable(message[:_LONGEST_MESSAGE])) from None


def from_json(fields: object, kind: type[D]) -> D:
    if not isinstance(fields, dict) or "format" not in fields or kind.TELLTALE not in fields:
        raise BadInput(f"it is not a memplan {kind.KIND}")
    if fields["format"] != 1:
        raise BadInput("it has a format that this release does not know: upgrade memplan")
    return convert(fields, kind, kind.KIND.replace(" ", "_"))


def load(path: Path, kind: type[D]) -> D:
    return load_json(path, kind.MAX_BYTES, lambda fields: from_json(fields, kind))


def save(path: Path, document: Document) -> None:
    write_json(path, to_json(document))
