"""The small types that several formats share."""

from __future__ import annotations

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=0, lt=1 << 60, description="bytes")]
Whole = Annotated[int, Meta(ge=0, lt=1 << 60)]
Count = Annotated[int, Meta(ge=1, lt=1 << 40)]
# The bounds keep out NaN and infinity. A measure's cost can be below zero.
Seconds = Annotated[float, Meta(gt=-1e19, lt=1e19)]
# Text with no control characters, which is safe to print.
Line = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f-\x9f\ud800-\udfff]*$(?!\n)")]

Verdict = Literal["fits", "too_close", "does_not_fit"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)  # from the best to the worst


class Site(Struct, frozen=True, kw_only=True):
    """Where in the program something happened. What is not known is empty."""

    phase: str = ""
    op: str = ""
    module: str = ""
    line: str = ""  # in the user's own code
    library_line: str = ""  # the innermost in a library other than torch


class Place(Site, frozen=True, kw_only=True):
    """A site, and the step that reached it."""

    step: int | None
