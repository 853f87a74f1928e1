"""The temporary folder through which memplan and a worker exchange one job."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from memplan._base.processes import encode_message
from memplan._formats.job import TraceJob, VerificationJob


@dataclasses.dataclass(frozen=True)
class JobFolder:
    path: Path

    @staticmethod
    @contextlib.contextmanager
    def create(job: TraceJob | VerificationJob) -> Iterator[JobFolder]:
        with tempfile.TemporaryDirectory(prefix="memplan-", ignore_cleanup_errors=True) as path:
            folder = JobFolder(Path(path).resolve())
            folder.diverted.mkdir()
            folder.job.write_bytes(encode_message(job))
            try:
                yield folder
            finally:
                folder._remove_empty_folders()

    @property
    def job(self) -> Path:
        return self.path / "job"

    @property
    def payload(self) -> Path:
        """The pickled model, optimizer and step."""
        return self.path / "payload"

    @property
    def findings(self) -> Path:
        """A TraceJob's TraceFindings; a VerificationJob's Samples or RunFailed."""
        return self.path / "findings"

    @property
    def trace(self) -> Path:
        """It is written last, so the findings are whole if it exists."""
        return self.path / "trace"

    @property
    def error(self) -> Path:
        """A Problem, if there is no trace."""
        return self.path / "error"

    @property
    def progress(self) -> Path:
        """It grows by one byte for each finished step."""
        return self.path / "progress"

    @property
    def diverted(self) -> Path:
        """Holds what the script believes it wrote over its checkpoints."""
        return self.path / "diverted"

    @property
    def made_folders(self) -> Path:
        """The real folders that the script made, each followed by a NUL."""
        return self.path / "made_folders"

    def _remove_empty_folders(self) -> None:
        # An empty checkpoint-500/ would be taken for the latest checkpoint when the user resumes.
        made = self.made_folders.read_bytes().split(b"\0") if self.made_folders.exists() else []
        for folder in reversed(made):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
