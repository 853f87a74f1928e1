"""The tracer uses torch's internal ABI, so it loads only under the torch it was built against."""

from __future__ import annotations

import torch

from memplan._base.errors import Unsupported
from memplan._native import _core


def check_torch() -> None:
    if str(torch.__version__) != _core.BUILT_FOR_TORCH:
        raise Unsupported(
            f"memplan was built against torch {_core.BUILT_FOR_TORCH}, but torch {torch.__version__} is installed. "
            "Rebuild it: pip install --force-reinstall --no-deps --no-cache-dir <where you installed it from>"
        )
