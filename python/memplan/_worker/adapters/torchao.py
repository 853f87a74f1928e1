"""torchao: its tensors decompose into ATen's ops and Triton's kernels, and its optimizers compile their step."""

from __future__ import annotations

import gc
import sys

TESTED = "0.18"


def is_used() -> bool:
    """transformers and PEFT import it whenever it is installed. A program uses it if it has made one of its objects."""
    torch = sys.modules["torch"]
    kinds = {type(each) for each in gc.get_objects()}
    bases = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
    return any(issubclass(kind, bases) and kind.__module__.startswith("torchao.") for kind in kinds)
