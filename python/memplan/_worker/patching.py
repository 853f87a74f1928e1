"""Small tools for replacing functions in other packages."""

from __future__ import annotations

import functools
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def wrap(owner: object, name: str) -> Callable[[Function], Function]:
    """Replaces `owner.name` with the decorated function, which gets the original as its first argument."""
    original = getattr(owner, name)

    def install(replacement: Function) -> Function:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, wrapper)
        return wrapper

    return install


def replace(owner: object, **values: object) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:

            @wrap(spec.loader, "exec_module")
            def _(original: Function, module: ModuleType) -> None:
                original(module)
                if module.__name__ == name:
                    self._action(module)

        return spec


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Patches a module once it is loaded, without loading it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))
