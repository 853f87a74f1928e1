"""Finds the torch to build against, and prints what CMake needs to know of it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

OLDEST = (2, 11)
TORCH_PYTHON = "MEMPLAN_TORCH_PYTHON"


def cuda_ops(native_functions: str) -> list[str]:
    """The ops that have a CUDA kernel of their own. A CPU build's dispatcher cannot tell."""
    entries = {text.partition("(")[0].strip(): text for text in native_functions.split("\n- func:")[1:]}
    kernel = re.compile(r"^    (\w+, *)*CUDA(, *\w+)*:|^  ufunc_inner_loop:", re.MULTILINE)
    direct = {name for name, text in entries.items() if kernel.search(text)}
    delegated = {
        name
        for name, text in entries.items()
        if direct.intersection(re.findall(r"^  structured_delegate: (\S+)", text, re.MULTILINE))
    }
    return sorted(f"aten::{name}" for name in direct | delegated)


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(name)
    return Path(spec.origin).parent


def describe_own_torch() -> str:
    """Reads torch's files, because importing it takes seconds and needs its CUDA libraries."""
    torch = package_folder("torch")
    version = runpy.run_path(str(torch / "version.py"))["__version__"]
    if tuple(int(part) for part in version.split(".")[:2]) < OLDEST:
        return f'set(TORCH_PROBLEM "memplan needs torch 2.11 or later, not {version}")'
    # A conda build keeps its headers and libraries in the prefix.
    roots = [torch, Path(sys.prefix)]
    include = next(root / "include" for root in roots if (root / "include/ATen/ATen.h").exists())
    library = next(root / "lib" for root in roots if (root / "lib/libtorch_cpu.so").exists())
    functions = package_folder("torchgen") / "packaged/ATen/native/native_functions.yaml"
    values = {
        "TORCH_VERSION": version,
        "TORCH_INCLUDE_DIR": include,
        "TORCH_LIBRARY_DIR": library,
        "TORCH_CUDA_OPS": "".join(f'"{name}",\n' for name in cuda_ops(functions.read_text("utf-8"))),
    }
    return "\n".join(f"set({name} [==[{value}]==])" for name, value in values.items())


def describe_torch(python: str | None = None) -> str | None:
    """Describes the torch of `python`, else of $MEMPLAN_TORCH_PYTHON, else of this interpreter."""
    python = python or os.environ.get(TORCH_PYTHON)
    # pip's build isolation hides the user's packages with these two variables. The user's torch is
    # the one to match, so look there before looking among the build's own packages.
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    for environment in (outside, dict(os.environ)):
        command = [python or sys.executable, __file__, "--own"]
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    return None


if __name__ == "__main__":
    missing = (
        f"{os.environ.get(TORCH_PYTHON) or sys.executable} has no torch: install it there, "
        f"or set {TORCH_PYTHON} to the Python that has it"
    )
    found = describe_own_torch() if "--own" in sys.argv else describe_torch()
    print(found or f"set(TORCH_PROBLEM [==[{missing}]==])")
