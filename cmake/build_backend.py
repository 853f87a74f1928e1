"""scikit-build-core, made to build against the torch of the environment that memplan is installed into."""

from __future__ import annotations

import argparse
import os
import subprocess
from pathlib import Path
from typing import Any

from find_torch import TORCH_PYTHON, describe_torch
from scikit_build_core import build as backend


def __getattr__(name: str) -> Any:
    return getattr(backend, name)


def _uv_target() -> str | None:
    """The Python that uv is installing into, or None if the installer is not uv.

    uv builds in a temporary environment and does not tell the build what it is for. So this runs
    `uv python find` with the options, folder and variables that the calling uv was started with.
    """
    parent = Path("/proc", str(os.getppid()))
    try:
        if (uv := (parent / "exe").readlink()).name != "uv":
            return None
        arguments, variables = (
            os.fsdecode((parent / name).read_bytes()).split("\0")[:-1] for name in ("cmdline", "environ")
        )
        folder = (parent / "cwd").readlink()
    except OSError:
        return None
    environment = dict(entry.split("=", 1) for entry in variables if "=" in entry)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--python", "-p", default=environment.get("UV_PYTHON"))
    parser.add_argument("--system", action="store_true")
    options, _ = parser.parse_known_args(arguments[1:])
    command = [str(uv), "python", "find"]
    if options.system:
        command.append("--system")
    if options.python:
        command.append(options.python)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    return str(folder / done.stdout.strip()) if done.returncode == 0 else None


def _active_python() -> str | None:
    """The Python of the activated environment, for tools such as `python -m build`."""
    prefix = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return str(Path(prefix, "bin/python")) if prefix else None


def _locate_torch() -> bool:
    """Whether the user has a torch. If another interpreter has it, this tells CMake which."""
    if os.environ.get(TORCH_PYTHON) or describe_torch():
        return True
    python = _uv_target() or _active_python()
    if python is None or describe_torch(python) is None:
        return False
    os.environ[TORCH_PYTHON] = python
    return True


def _torch_if_missing() -> list[str]:
    return [] if _locate_torch() else ["torch>=2.11"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*backend.get_requires_for_build_wheel(config_settings), *_torch_if_missing()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*backend.get_requires_for_build_editable(config_settings), *_torch_if_missing()]


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    _locate_torch()
    return backend.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    _locate_torch()
    return backend.build_editable(wheel_directory, config_settings, metadata_directory)
