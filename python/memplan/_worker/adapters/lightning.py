"""Lightning: it builds a whole checkpoint in memory before it writes it, and may send it to a remote store."""

from __future__ import annotations

from typing import Any

import torch

from memplan._base.patching import after_import, rebind
from memplan._worker.sandbox.checkpoints import note_unsaved
from memplan._worker.sandbox.view import View


def _save(checkpoint: object, filepath: Any) -> None:
    if "://" in str(filepath):
        note_unsaved()
    else:
        torch.save(checkpoint, filepath)


def guard_fabric(package: str) -> None:
    after_import(f"{package}.utilities.cloud_io", lambda module: rebind(module._atomic_save, _save))


def guard_files(_: View) -> None:
    guard_fabric("lightning.fabric")
