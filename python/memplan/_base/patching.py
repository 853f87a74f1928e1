"""Puts memplan's code around other packages' functions, so that patches nest and can end in any order.

Saving a function, replacing it and putting it back later goes wrong when two parties overlap: whoever ends first
removes the other's patch too. So each patched function has one owner, a `Chain`, and the parties join and leave it.
"""

from __future__ import annotations

import functools
import importlib.abc
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Function = Callable[..., Any]
Undo = Callable[[], None]

# For each watched module whose code is running now: the actions that wait for it to finish.
_being_imported: dict[str, list[Callable[[Any], object]]] = {}


class Chain:
    """The interceptors around one function. Each gets the next as its first argument; the newest is outermost."""

    def __init__(self, original: Function, restore: Undo) -> None:
        self.call = self._original = original
        self._restore = restore
        self._interceptors: dict[object, Function] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def join(self, interceptor: Function) -> Undo:
        ticket = object()
        self._interceptors[ticket] = interceptor
        self._link()
        return functools.partial(self._leave, ticket)

    def _leave(self, ticket: object) -> None:
        if self._interceptors.pop(ticket, None):
            self._link()
            if not self._interceptors:
                self._restore()

    def _link(self) -> None:
        call = self._original
        for interceptor in self._interceptors.values():
            call = functools.partial(interceptor, call)
        self.call = call


def _install_chain(owner: object, name: str) -> Chain:
    original, was_inherited = getattr(owner, name), name not in vars(owner)

    # A real function, since a Chain would not bind `self` as a method does.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return chain.call(*args, **kwargs)

    def restore() -> None:
        # If another library has since wrapped ours, the empty chain stays inside its wrapper and passes calls on.
        if vars(owner).get(name) is wrapper:
            delattr(owner, name) if was_inherited else setattr(owner, name, original)

    chain = Chain(original, restore)
    # functools.wraps copies attributes, so the pair tells our wrapper from another library's wrapper around it.
    vars(wrapper)["_memplan_chain"] = wrapper, chain
    setattr(owner, name, wrapper)
    return chain


def intercept(owner: object, name: str, interceptor: Function) -> Undo:
    """Sends each call of `owner.name` to `interceptor(original, *args, **kwargs)`, until the result is called."""
    current = vars(owner).get(name)
    wrapper, chain = getattr(current, "_memplan_chain", (None, None))
    if chain is None or wrapper is not current:
        chain = _install_chain(owner, name)
    return chain.join(interceptor)


def wrap(owner: object, name: str) -> Callable[[Function], Function]:
    """`intercept` as a decorator, for a patch that lasts as long as the process. It gives the patched function."""

    def install(interceptor: Function) -> Function:
        intercept(owner, name, interceptor)
        return getattr(owner, name)  # type: ignore[no-any-return]

    return install


def replace(owner: object, **values: object) -> None:
    """Sets attributes for good, where nothing needs the originals."""
    for name, value in values.items():
        setattr(owner, name, value)


def rebind(original: object, replacement: object) -> None:
    """Replaces a function in every module that holds it, which covers `from package import function`."""
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is original:
                setattr(module, name, replacement)


class _ImportWatch(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[Any], object], acts_first: bool) -> None:
        self._name, self._action, self._acts_first = name, action, acts_first

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        # Finding a module is not yet importing it: libraries often only ask whether another is installed.
        if spec and spec.loader:
            intercept(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, execute: Function, module: ModuleType) -> None:
        # One loader may serve several modules.
        if module.__name__ != self._name:
            execute(module)
            return
        waiting = _being_imported.setdefault(self._name, [])
        try:
            self._action(module) if self._acts_first else waiting.append(self._action)
            execute(module)
        finally:
            _being_imported.pop(self._name, None)
        while waiting:
            waiting.pop(0)(module)


def _watch_import(name: str, action: Callable[[Any], object], acts_first: bool) -> None:
    if name in _being_imported and not acts_first:
        _being_imported[name].append(action)
    elif name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, action, acts_first))


def after_import(name: str, action: Callable[[Any], object]) -> None:
    """Calls `action(module)` once that module's code has run, or now if it has. It does not import the module."""
    _watch_import(name, action, acts_first=False)


def before_import(name: str, action: Callable[[Any], object]) -> None:
    """Calls `action(module)` just before that module's code runs, or now if it has run already."""
    _watch_import(name, action, acts_first=True)
