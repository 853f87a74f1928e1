"""Support for libraries other than torch: one file for each, named as the library is imported.

The file is loaded when the program imports its library, just before the library's own code runs. It may define:

- `replace_kernels()`, which keeps the library's GPU code off the virtual device, and records its kernels instead;
- `guard_files(view)`, which gives the library's native code the view's real paths, and keeps its checkpoints sparse;
- `is_used()`, if importing the library does not mean that the program uses it.

The first two reach the library's modules with `after_import`. The report names each library that has an adapter.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any

from memplan._base.errors import Unsupported
from memplan._base.patching import before_import
from memplan._base.text import printable
from memplan._worker.sandbox.view import View

_LIBRARIES = [module.name for module in pkgutil.iter_modules(__path__)]


def _adapter(library: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{library}")


def _call_on_import(function: str, *arguments: object) -> None:
    def call(library: ModuleType) -> None:
        if found := getattr(_adapter(library.__name__), function, None):
            found(*arguments)

    for library in _LIBRARIES:
        before_import(library, call)


@functools.cache
def replace_kernels() -> None:
    """For the virtual device, once in each process. A run on a real GPU keeps the libraries' own kernels."""
    _call_on_import("replace_kernels")


def guard_files(view: View) -> None:
    """For torch's own files, and for those of each library that the program goes on to import."""
    from memplan._worker.sandbox import checkpoints, downloads

    checkpoints.install(view)
    downloads.install(view)
    _call_on_import("guard_files", view)


def imported_libraries() -> set[str]:
    """The libraries with an adapter that this process has imported and used."""
    loaded = (library for library in _LIBRARIES if sys.modules.get(library))
    return {library for library in loaded if getattr(_adapter(library), "is_used", lambda: True)()}


def versions_of(libraries: set[str]) -> dict[str, str]:
    return {name: printable(str(getattr(sys.modules[name], "__version__", ""))) for name in sorted(libraries)}


def require(library: str) -> Any:
    """Imports an optional library, or says how to install it."""
    try:
        return importlib.import_module(library)
    except ImportError:
        raise Unsupported(f"this needs {library}: pip install {library}") from None
