"""The copy of Lightning's Fabric that the pytorch_lightning package is built on."""

from __future__ import annotations

from memplan._worker.adapters.lightning import grant_devices, guard_fabric
from memplan._worker.sandbox.view import View


def replace_kernels() -> None:
    grant_devices("lightning_fabric")


def guard_files(_: View) -> None:
    guard_fabric("lightning_fabric")
