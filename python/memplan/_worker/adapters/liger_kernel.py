"""Liger: its kernels are Triton's, so tracing it needs nothing more. This puts it on a config's model."""

from __future__ import annotations

from typing import Any

from memplan._base.errors import Unsupported
from memplan._worker.adapters import require

TESTED = "0.8"


def apply_to(model: Any) -> None:
    """As Trainer's `use_liger_kernel` does."""
    patches = require("liger_kernel.transformers.monkey_patch")
    if model.config.model_type not in patches.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise Unsupported(f"Liger has no kernels for {model.config.model_type}: leave out --liger")
    patches._apply_liger_kernel_to_instance(model=model)
