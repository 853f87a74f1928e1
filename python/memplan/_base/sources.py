"""Whose code a source file is: the user's, a library's, or machinery that no report should name."""

from __future__ import annotations

import functools
import glob
import os
import re
import sys
import sysconfig

from memplan._base.text import printable

_INSTALLED = re.compile(r"(?:.*/)?(?:site|dist)-packages/(.*)", re.DOTALL)
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MACHINERY = (sysconfig.get_path("stdlib") + os.sep, PACKAGE_FOLDER, "<frozen ")
# What torch.compile generates: a graph's code, or a file that is named by a hash.
_GENERATED = re.compile(r"^<eval_with_key>|/\w\w/c[a-z2-7]{51}\.py$")
_NATIVE = re.compile(r"|\?\?|.*\.(c|cc|cpp|cu|cuh|h|hpp|S|so[.\d]*)", re.DOTALL)
_STANDARD_LIBRARY = re.compile(r"/lib/python3\.\d+/(?!(site|dist)-packages/)")
_TORCH = re.compile(r"(?:^|/)torch/(?=(?:nn|optim|autograd|utils|amp|cuda|distributed|_\w+)[/.])(.*)", re.DOTALL)
_TORCH_ROLES = {
    "nn/modules/module.py": "module",
    "optim/": "optimizer",
    "autograd/graph.py": "autograd",
    "autograd/__init__.py": "autograd",
}


@functools.cache
def name_if_installed(file: str) -> str | None:
    """The path from its package's folder down, if pip put it there. `pip install --target` can choose any folder."""
    if installed := _INSTALLED.match(file):
        return installed[1]
    for folder in sys.path:
        name = file.removeprefix(folder + os.sep)
        package = name.partition(os.sep)[0]
        if folder and package != name != file and glob.glob(f"{glob.escape(package)}-*.dist-info", root_dir=folder):
            return name
    return None


def is_installed(file: str) -> bool:
    return name_if_installed(file) is not None


def classify(file: str) -> tuple[str, bool]:
    """The name to show, which is empty for machinery, and whether the file is the user's."""
    if (name := name_if_installed(file)) is not None:
        return ("" if name.startswith(("torch/", "memplan/")) else printable(name)), False
    return ("", False) if file.startswith(_MACHINERY) or _GENERATED.search(file) else (printable(file), True)


def describe_recorded(name: bytes) -> tuple[str, str]:
    """For a file in a stack from any machine: the name to show, and its role."""
    file = name.decode(errors="replace").replace("\\", "/")
    if _NATIVE.fullmatch(file):
        return "", "native"
    if inside := _TORCH.search(file):
        return "", next((role for start, role in _TORCH_ROLES.items() if inside[1].startswith(start)), "machinery")
    shown, is_users = classify(file)
    if not shown or _STANDARD_LIBRARY.search(file):
        return "", "machinery"
    return shown, "user" if is_users else "library"
