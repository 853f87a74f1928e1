"""The worker behind `memplan trace`."""

from __future__ import annotations

from pathlib import Path

from memplan._job import Job
from memplan._process import Channel
from memplan._run_script import run_as_main
from memplan._worker.session import Session


def trace_script(session: Session, argv: list[str]) -> None:
    if session.executor:
        from memplan._executor.attach import attach

        attach(session.executor)
    run_as_main(argv)


def main(channel: Channel, folder: str) -> None:
    job = Job(Path(folder))
    settings, details = job.request()
    session = Session(job, settings, channel if details.get("rank") else None)
    session.run(lambda _: trace_script(session, details["argv"]), traceback_in_error=details.get("quiet", False))
