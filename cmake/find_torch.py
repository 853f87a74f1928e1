"""Finds the torch to build against, and prints what CMake needs to know of it."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

OLDEST = (2, 11)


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


def describe_own_torch() -> str:
    import torch
    import torchgen

    release = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if release < OLDEST:
        return f'set(TORCH_PROBLEM "memplan needs torch 2.11 or later, not {torch.__version__}")'
    # A conda build keeps its headers and libraries in the prefix.
    roots = [Path(torch.__file__).parent, Path(sys.prefix)]
    include = next(root / "include" for root in roots if (root / "include/ATen/ATen.h").exists())
    library = next(root / "lib" for root in roots if (root / "lib/libtorch_cpu.so").exists())
    functions = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    values = {
        "TORCH_VERSION": torch.__version__,
        "TORCH_INCLUDE_DIR": include,
        "TORCH_LIBRARY_DIR": library,
        "TORCH_CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
        "TORCH_CUDA_OPS": "".join(f'"{name}",\n' for name in cuda_ops(functions.read_text("utf-8"))),
    }
    return "\n".join(f"set({name} [==[{value}]==])" for name, value in values.items())


def describe_torch() -> str | None:
    """Looks past pip's build isolation first: the user's own torch is the one to match."""
    outside = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    active = [Path(os.environ[k], "bin/python") for k in ("VIRTUAL_ENV", "CONDA_PREFIX") if k in os.environ]
    attempts = [(Path(sys.executable), outside), (Path(sys.executable), dict(os.environ))]
    for python, environment in attempts + [(path, outside) for path in active if path.exists()]:
        done = subprocess.run([python, __file__, "--own"], env=environment, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return done.stdout
    return None


if __name__ == "__main__":
    missing = f"{sys.executable} has no torch: install it, then run pip install --no-build-isolation ."
    found = describe_own_torch() if "--own" in sys.argv else describe_torch()
    print(found or f"set(TORCH_PROBLEM [==[{missing}]==])")
