"""What `memplan explain --json` writes. docs/formats.md describes each field."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from memplan._formats.codec import Document
from memplan._formats.common import Place, Site, Size
from memplan._formats.report import Cause, Growth, WhatIf

ExplainedCause = Literal[Cause, "capped", "outside_allocator", "unknown"]


class LineTotal(Site, frozen=True, kw_only=True):
    """What the live blocks from one line of code add up to."""

    bytes: Size
    blocks: int


class HoldingBlock(Site, frozen=True, kw_only=True):
    bytes: Size


class HeldSegment(Struct, frozen=True, kw_only=True):
    """A mostly free segment, and the largest of the live blocks that keep it from being released."""

    bytes: Size
    free: int
    block_count: int
    blocks: list[HoldingBlock]


class Explanation(Document, frozen=True, kw_only=True):
    """Why a run ran out of memory. An error's text does not show the fields that have defaults."""

    KIND = "explanation"
    TELLTALE = "held_open"

    out_of_memory: bool
    cause: ExplainedCause | None
    reason: str = ""
    place: Place
    requested: int
    allocated: int
    reserved: int
    limit: int
    other_processes: int
    largest_hole: int | None = None
    lines: list[LineTotal] = []
    held_open: list[HeldSegment] = []
    growth: Growth | None = None
    lower_bound: int | None = None
    what_ifs: list[WhatIf] = []
    remedies: list[str]
    assumptions: list[str]
