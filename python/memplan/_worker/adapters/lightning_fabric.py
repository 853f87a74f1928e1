"""The copy of Lightning's Fabric that the pytorch_lightning package saves its checkpoints with."""

from __future__ import annotations

from memplan._worker.adapters.lightning import guard_fabric
from memplan._worker.sandbox.view import View


def guard_files(_: View) -> None:
    guard_fabric("lightning_fabric")
