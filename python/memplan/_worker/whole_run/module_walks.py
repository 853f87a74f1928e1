"""Quicker forms of torch's walks over a model's modules. A trainer makes several of them in each step."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from memplan._base.patching import Function, wrap
from memplan._native import _core

_WALKS = ("named_modules", "named_parameters", "_named_members", "children")


def _are_plain(kinds: set[type], methods: Iterable[str]) -> bool:
    return all(getattr(kind, name) is getattr(nn.Module, name) for kind in kinds for name in methods)


def _train(train: Function, root: nn.Module, mode: bool = True) -> Any:
    """Nothing is to be done if all are in that mode already, and none has its own way to change it."""
    # A class with its own way is most often near the top, where it is found without a walk.
    if root.training is not mode or not _are_plain(set(map(type, root.children())), ("train",)):
        return train(root, mode)
    below = _core.modules_of(root)[1:]
    if not _are_plain(set(map(type, below)), ("train",)):
        return train(root, mode)
    has_work = [each for each in map(vars, below) if each.get("training") is not mode or "train" in each]
    return train(root, mode) if has_work else root


def _list_at_once(name: str, listing: Callable[[nn.Module], tuple[list[Any], set[type]]]) -> None:
    @wrap(nn.Module, name)
    def _(walk: Function, root: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not args and kwargs in ({}, {"recurse": True}):
            found, kinds = listing(root)
            if _are_plain(kinds, _WALKS):
                return iter(found)
        return walk(root, *args, **kwargs)


def install() -> None:
    """Only once training has begun: these list the tree at once, and a script may edit it while it walks to set up."""
    wrap(nn.Module, "train")(_train)
    _list_at_once("parameters", lambda root: _core.list_parameters(root, False))
    _list_at_once("named_parameters", lambda root: _core.list_parameters(root, True))
    _list_at_once("named_modules", _core.list_named_modules)
