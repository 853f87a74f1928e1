"""Predicts a PyTorch training run's GPU memory, with no GPU."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from memplan._estimates import Estimate, Estimates, OpEstimate
from memplan._parallel.layout import Layout, Layouts
from memplan._plan import AppliedPlan, Plan
from memplan.errors import BadInput, DoesNotFit, MemplanError, ScriptFailed, Unsupported
from memplan.report import Report

if TYPE_CHECKING:
    from memplan._hooks.for_lightning import LightningCallback as LightningCallback
    from memplan._hooks.for_transformers import TrainerCallback as TrainerCallback
    from memplan._hooks.profile import Moment, profile
    from memplan._meta_tensor import MetaTensor
    from memplan._parallel.api import parallel
    from memplan._trace_step import plan, trace

__all__ = [
    "AppliedPlan",
    "BadInput",
    "DoesNotFit",
    "Estimate",
    "Estimates",
    "Layout",
    "Layouts",
    "MemplanError",
    "MetaTensor",
    "Moment",
    "OpEstimate",
    "Plan",
    "Report",
    "ScriptFailed",
    "Unsupported",
    "parallel",
    "plan",
    "profile",
    "trace",
]

# These import torch, which the command line does without.
_LAZY = {
    "LightningCallback": "memplan._hooks.for_lightning",
    "TrainerCallback": "memplan._hooks.for_transformers",
    "Moment": "memplan._hooks.profile",
    "profile": "memplan._hooks.profile",
    "parallel": "memplan._parallel.api",
    "MetaTensor": "memplan._meta_tensor",
    "plan": "memplan._trace_step",
    "trace": "memplan._trace_step",
}


def __getattr__(name: str) -> Any:
    if name == "runtime":
        return importlib.import_module("memplan.runtime")
    if name not in _LAZY:
        raise AttributeError(f"module 'memplan' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
