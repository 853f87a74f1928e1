"""Keeps a worker's program from replacing or deleting the user's files."""

from __future__ import annotations

from memplan._formats.job_folder import JobFolder
from memplan._worker.sandbox import overlay_calls
from memplan._worker.sandbox.overlay import Overlay
from memplan._worker.sandbox.overlay_calls import open_files

__all__ = ["enter", "open_files"]


def enter(folder: JobFolder) -> Overlay:
    """From now on, the standard library's and torch's file functions go through the overlay that this returns."""
    from memplan._worker.sandbox import checkpoints

    overlay = Overlay(folder.diverted, folder.made_folders)
    overlay.on_divert = checkpoints.note_diverted
    overlay_calls.install(overlay)
    checkpoints.install(overlay)
    return overlay
