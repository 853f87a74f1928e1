"""Tells the forward of a custom autograd Function from other code that runs without gradients."""

from __future__ import annotations

import torch


def in_custom_function() -> bool:
    """Function.apply turns forward-mode gradients off. Only inference mode does so too; no_grad does not."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
