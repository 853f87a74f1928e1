"""Decides whether the script's torch.compile takes effect while a plan is applied.

A plan fits only the kernels that it was made for. Unless those are the script's compiled ones, they are turned off.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from memplan._base.patching import Function
from memplan._executor.activations import untaped
from memplan._executor.script_line import warn
from memplan._formats.plan import PlanData
from memplan._torch import compiler


class _Thread(threading.local):
    plan_compiles = False


# Each owner, and the warning that it still has to give. They are held weakly, since a plan need not be removed.
_owners: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
_thread = _Thread()


def _is_eager() -> bool:
    if _thread.plan_compiles:
        return False
    if warning := next(filter(None, _owners.values()), ""):
        _owners.update(dict.fromkeys(_owners, ""))
        warn(warning)
    return bool(_owners)


def _off_the_tape(compile_frame: Function, *args: Any, **kwargs: Any) -> Any:
    """The compiler's own ops would be counted in the first step alone, and shift its keys."""
    with untaped():
        return compile_frame(*args, **kwargs)


@functools.cache
def _install() -> None:
    compiler.run_eagerly_while(_is_eager)
    compiler.skip_own_frames()
    compiler.around_compilations(_off_the_tape)


def take(owner: object, plan: PlanData) -> None:
    _install()
    if not plan.script_compiles:
        why = "compiles the layers itself" if plan.compiled else "was made from the eager program"
        _owners[owner] = f"torch.compile is ignored while a plan is applied, because the plan {why}"


def release(owner: object) -> None:
    _owners.pop(owner, None)


@contextlib.contextmanager
def plan_compiles() -> Iterator[None]:
    """Compiled functions that are called within are the plan's own."""
    before, _thread.plan_compiles = _thread.plan_compiles, True
    try:
        yield
    finally:
        _thread.plan_compiles = before


def is_plan_compiling() -> bool:
    return _thread.plan_compiles
