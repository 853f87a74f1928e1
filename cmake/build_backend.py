"""scikit-build-core, plus torch as a build requirement only where none is installed yet."""

from __future__ import annotations

from typing import Any

from find_torch import describe_torch
from scikit_build_core import build as backend


def __getattr__(name: str) -> Any:
    return getattr(backend, name)


def _torch_if_missing() -> list[str]:
    return [] if describe_torch() else ["torch>=2.11"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*backend.get_requires_for_build_wheel(config_settings), *_torch_if_missing()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*backend.get_requires_for_build_editable(config_settings), *_torch_if_missing()]
