"""The worker that traces one job and exits. `memplan trace` starts one, or one for each rank."""

from __future__ import annotations

from pathlib import Path

from memplan._base.processes import Channel
from memplan._formats.job_folder import JobFolder
from memplan._worker import sandbox

before_threads = sandbox.prepare


def main(channel: Channel, folder: str) -> None:
    # These import torch, which starts threads.
    from memplan._worker.programs import run_program
    from memplan._worker.session import Session

    Session(JobFolder(Path(folder)), channel).run(run_program)
