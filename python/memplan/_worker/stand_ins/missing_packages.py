"""Lets a script import flash-attn where it is not installed, since building it needs the CUDA toolkit.

A script that can do without the package must still find it missing. So the stand-ins exist only once a run has failed
for want of one, or if the user names them.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from types import ModuleType

from memplan._base.errors import BadInput

_VARIABLE = "MEMPLAN_STAND_INS"
_PACKAGES = ("flash_attn", "flash_attn_interface")
# The last is how transformers reports the imports of a model's remote code.
_MISSING = re.compile(r"(?:No module named '|not found in your environment: (?:.*, )?)(flash_attn\w*)")


def _named() -> list[str]:
    return [name.strip() for name in os.environ.get(_VARIABLE, "").split(",") if name.strip()]


def remedy_for(error: BaseException | None) -> dict[str, str]:
    """The variables under which the script would not have failed with this error, if there are any."""
    while error:
        found = _MISSING.search(str(error)) if isinstance(error, ImportError) else None
        if found and found[1] in _PACKAGES and found[1] not in _named():
            return {_VARIABLE: ",".join([*_named(), found[1]])}
        error = error.__context__
    return {}


class _Finder:
    def __init__(self, packages: list[str]) -> None:
        self._packages = packages

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] not in self._packages:
            return None
        from memplan._worker.stand_ins.flash_interface import MODULES

        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name in MODULES else None  # type: ignore[arg-type]

    def create_module(self, _: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        from memplan._worker.stand_ins.flash_interface import MODULES

        vars(module).update(MODULES[module.__name__])


def install() -> None:
    if unknown := set(_named()) - set(_PACKAGES):
        raise BadInput(f"{_VARIABLE} names {min(unknown)!r}: choose among {', '.join(_PACKAGES)}")
    if missing := [name for name in _named() if name not in sys.modules and not importlib.util.find_spec(name)]:
        sys.meta_path.append(_Finder(missing))
