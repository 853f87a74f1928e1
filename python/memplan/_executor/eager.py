"""Keeps torch.compile off while a plan is applied.

A plan is made from the eager program. Compiled code would bypass the executor, and allocate in another way.
"""

from __future__ import annotations

import functools
import weakref

from memplan._executor.script_line import warn
from memplan._torch.patches import run_eagerly_while

# Each owner, and whether the user has been warned. They are held weakly, since a plan need not be removed.
_owners: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()


def _is_eager() -> bool:
    if not all(_owners.values()):
        _owners.update(dict.fromkeys(_owners, True))
        warn("torch.compile is ignored while a plan is applied, because the plan was made from the eager program")
    return bool(_owners)


@functools.cache
def _install() -> None:
    run_eagerly_while(_is_eager)


def require(owner: object) -> None:
    _install()
    _owners.setdefault(owner, False)


def release(owner: object) -> None:
    _owners.pop(owner, None)
