"""A prediction, and the reasons for it."""

from __future__ import annotations

import copy
import json
import os
from pathlib import Path
from typing import Any

from memplan import _core
from memplan._files import write_atomically
from memplan._report_text import render


class Report:
    """What `memplan.trace` returns. Each field of docs/formats.md is an attribute; sizes are bytes."""

    gpu: str
    verdict: str
    out_of_memory: bool
    peak_allocated: int
    peak_reserved: int
    peak_requested: int
    peak_process: int
    peak_pinned: int
    assumptions: list[str]

    def __init__(self, trace: _core.Trace, fields: dict[str, Any]) -> None:
        self._trace = trace
        self._fields = fields
        vars(self).update(copy.deepcopy(fields))

    def to_dict(self) -> dict[str, Any]:
        """The fields that `--json` writes."""
        return copy.deepcopy(self._fields)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), (json.dumps(self._fields, indent=2) + "\n").encode())

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `memplan replay` reads."""
        write_atomically(Path(path), self._trace.encode())

    def __repr__(self) -> str:
        return render(self._fields)
