"""Predicts a PyTorch training run's GPU memory, with no GPU."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from memplan._api.layouts import Layout, Layouts
from memplan._api.plan import AppliedPlan, Plan
from memplan._reports.estimates import Estimate, Estimates, OpEstimate
from memplan.errors import BadInput, DoesNotFit, MemplanError, ScriptFailed, Unsupported
from memplan.report import Report

if TYPE_CHECKING:
    from memplan._api.meta_tensor import MetaTensor
    from memplan._api.parallel import parallel
    from memplan._api.step import plan, trace
    from memplan._hooks.for_lightning import LightningCallback as LightningCallback
    from memplan._hooks.for_transformers import TrainerCallback as TrainerCallback
    from memplan._hooks.profiler import Moment, profile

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

# These import torch, which takes seconds. They load on first use, so that the command line starts quickly.
_LAZY = {
    "LightningCallback": "memplan._hooks.for_lightning",
    "TrainerCallback": "memplan._hooks.for_transformers",
    "Moment": "memplan._hooks.profiler",
    "profile": "memplan._hooks.profiler",
    "parallel": "memplan._api.parallel",
    "MetaTensor": "memplan._api.meta_tensor",
    "plan": "memplan._api.step",
    "trace": "memplan._api.step",
}


def __getattr__(name: str) -> Any:
    if name == "runtime":
        return importlib.import_module("memplan.runtime")
    if name not in _LAZY:
        raise AttributeError(f"module 'memplan' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
