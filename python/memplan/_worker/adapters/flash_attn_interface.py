"""flash-attn 3, where it is installed: its public functions are replaced, since they are thin covers of its kernels."""

from __future__ import annotations

from memplan._base.patching import after_import, replace
from memplan._worker.stand_ins.flash_interface import MODULES


def replace_kernels() -> None:
    after_import("flash_attn_interface", lambda module: replace(module, **MODULES["flash_attn_interface"]))
