"""Whose code a source file is: the user's, a library's, or machinery that no report should name."""

from __future__ import annotations

import os
import re
import sysconfig

from memplan._files import printable

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)", re.DOTALL)
_MACHINERY = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(__file__) + os.sep, "<frozen ")


def is_installed(file: str) -> bool:
    return _INSTALLED.match(file) is not None


def classify(file: str) -> tuple[str, bool]:
    """The name to show, which is empty for machinery, and whether the file is the user's."""
    if installed := _INSTALLED.match(file):
        return ("" if installed[1].startswith(("torch/", "memplan/")) else printable(installed[1])), False
    return ("", False) if file.startswith(_MACHINERY) else (printable(file), True)
