"""Runs the user's script."""

from __future__ import annotations

import os

from memplan._base.commands import LAUNCHERS
from memplan._base.scripts import run_as_main
from memplan._formats.job import ScriptProgram
from memplan._native import _tracer
from memplan._torch.launchers import intercept_launches
from memplan._worker.device.cuda_device import choose_device
from memplan._worker.session import Session


def attach_executor(session: Session) -> None:
    """Lets a plan or a survey find the models that the program goes on to make."""
    if session.executor:
        from memplan._executor.attach import attach

        attach(session.executor)


def run(session: Session, program: ScriptProgram) -> None:
    attach_executor(session)
    for note in program.notes:
        _tracer.assume(note)
    visible = program.environment.get("CUDA_VISIBLE_DEVICES")
    if visible and not session.job.rank and os.path.basename(program.argv[0]) in LAUNCHERS:
        choose_device(0, len(visible.split(",")))
    intercept_launches(session.hand_over)
    run_as_main(program.argv)
