"""The folder through which memplan and a worker process exchange one job."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memplan._gpu_profile import GpuProfile
from memplan._settings import Settings


@dataclasses.dataclass(frozen=True)
class Job:
    folder: Path

    @staticmethod
    @contextlib.contextmanager
    def create(settings: Settings, **details: Any) -> Iterator[Job]:
        with tempfile.TemporaryDirectory(prefix="memplan-", ignore_cleanup_errors=True) as folder:
            job = Job(Path(folder).resolve())
            job.diverted.mkdir()
            (job.folder / "request").write_text(json.dumps([dataclasses.asdict(settings), details]))
            try:
                yield job
            finally:
                job._remove_empty_folders()

    def request(self) -> tuple[Settings, dict[str, Any]]:
        settings, details = json.loads((self.folder / "request").read_text())
        return Settings(**settings | {"gpu": GpuProfile(**settings["gpu"])}), details

    @property
    def payload(self) -> Path:
        """The pickled model, optimizer and step."""
        return self.folder / "payload"

    @property
    def trace(self) -> Path:
        return self.folder / "trace"

    @property
    def error(self) -> Path:
        """[class name, message], where there is no trace."""
        return self.folder / "error"

    @property
    def progress(self) -> Path:
        """One byte for each finished step."""
        return self.folder / "progress"

    @property
    def unmeasured(self) -> Path:
        """The op calls that the cache lacked, one to a line."""
        return self.folder / "unmeasured"

    @property
    def findings(self) -> Path:
        """[the libraries' modules that were imported, the survey if one was asked for]"""
        return self.folder / "findings"

    @property
    def diverted(self) -> Path:
        """Holds what the script believes it wrote over its checkpoints."""
        return self.folder / "diverted"

    @property
    def made_folders(self) -> Path:
        """The real folders that the script made, each followed by a NUL."""
        return self.folder / "made_folders"

    def _remove_empty_folders(self) -> None:
        # An empty checkpoint-500/ would be taken for the latest checkpoint when the user resumes.
        made = self.made_folders.read_bytes().split(b"\0") if self.made_folders.exists() else []
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
