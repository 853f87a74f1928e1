"""Runs the user's script."""

from __future__ import annotations

from memplan._base.scripts import run_as_main
from memplan._formats.job import ScriptProgram
from memplan._worker.session import Session


def attach_executor(session: Session) -> None:
    """Lets a plan or a survey find the models that the program goes on to make."""
    if session.executor:
        from memplan._executor.attach import attach

        attach(session.executor)


def run(session: Session, program: ScriptProgram) -> None:
    attach_executor(session)
    run_as_main(program.argv)
