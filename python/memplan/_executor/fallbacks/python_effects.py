"""Stops Python code just before it would change anything that outlives the call.

A fallback runs a module's code once for each tile, and again in the backward pass, where the script would run it once.
That is only the same if the code has no effects. So the code is followed line by line, and may only assign to its own
variables and call functions that are known to be pure.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import inspect
import itertools
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

import torch

from memplan._base.garbage import no_collections
from memplan._base.sources import PACKAGE_FOLDER, is_installed, name_if_installed

# These libraries fill caches and edit keyword arguments as they run, so their own lines are not checked.
_TRUSTED = ("transformers/", "peft/", "einops/", "triton/", "bitsandbytes/", "liger_kernel/")
_TRUSTED_FOLDERS = (PACKAGE_FOLDER, os.path.dirname(torch.__file__) + os.sep)
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PURE_STANDARD = {"abc", "collections", "contextlib", "enum", "functools", "inspect", "typing", "weakref"}
_PURE_BUILTINS = {abs, all, any, callable, divmod, getattr, hasattr, id, isinstance, issubclass, iter, len, max, min}
_PURE_BUILTINS |= {pow, round, sorted, sum}
_PURE_METHODS = {"copy", "count", "get", "index", "items", "keys", "values"}
_TORCH_EFFECTS = re.compile(r"register_\w+|retain_grad|add_module|train|save|(manual_)?seed|set_(rng_)?state")
_LITERALS = {"BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_CONST_KEY_MAP", "LIST_EXTEND"}
_SIZES = {"shape", "size", "numel", "len"}


@dataclasses.dataclass
class _Code:
    """What one function's bytecode may do."""

    # By line: the local variable whose item or attribute is assigned, or None if the target is anything else.
    stores: dict[int | None, list[str | None]]
    size_reads: set[int | None]  # the lines that read a tensor's size, other than its last
    containers: set[str]  # the variables that only ever hold a list, set or dict that the call itself has made


def _target_of(store: dis.Instruction, instructions: list[dis.Instruction]) -> str | None:
    """In `a[i] = x` and `a.b = x`, only the load of `a` starts at the same place in the source as the store."""

    def start(each: dis.Instruction) -> object:
        return each.positions and (each.positions.lineno, each.positions.col_offset)

    loads = [each for each in instructions if each.offset < store.offset and start(each) == start(store)]
    is_local = loads and loads[0].opname.startswith("LOAD_FAST") and isinstance(loads[0].argval, str)
    is_direct = all(each.opname in ("COPY", "SWAP", "BINARY_OP") for each in loads[1:])
    return loads[0].argval if is_local and is_direct else None


def _stores_literal(position: int, instructions: list[dis.Instruction]) -> bool:
    """Whether the store at this position is that of `a = [...]`, or one of those of `a, b = [], {}`."""
    earlier = instructions[:position]
    if earlier[-1].opname in _LITERALS:
        return True
    while earlier and earlier[-1].opname in ("STORE_FAST", "SWAP"):
        earlier.pop()
    names = (each.opname for each in instructions[len(earlier) :])
    stores = list(itertools.takewhile(lambda name: name in ("STORE_FAST", "SWAP"), names)).count("STORE_FAST")
    return stores > 0 and all(each.opname in _LITERALS and not each.arg for each in earlier[-stores:])


@functools.cache
def _read(code: CodeType) -> _Code:
    instructions, found = list(dis.get_instructions(code)), _Code({}, set(), set())
    arguments = inspect.getargs(code)
    others = {*arguments.args, arguments.varargs}
    found.containers.update(filter(None, [arguments.varkw]))
    for position, (each, after) in enumerate(itertools.zip_longest(instructions, instructions[1:])):
        line, (action, _, kind) = each.positions and each.positions.lineno, each.opname.partition("_")
        if action in ("STORE", "DELETE"):
            if kind in ("ATTR", "SUBSCR", "SLICE"):
                found.stores.setdefault(line, []).append(_target_of(each, instructions))
            elif kind == "GLOBAL" or each.argval in code.co_freevars:
                found.stores.setdefault(line, []).append(None)
            else:
                (found.containers if _stores_literal(position, instructions) else others).add(each.argval)
        elif action == "LOAD" and kind in ("ATTR", "METHOD", "GLOBAL"):
            # NumPy's generators are compiled in a way that reports no calls, so they are known by name.
            if each.argval == "random":
                found.stores.setdefault(line, []).append(None)
            if each.argval in _SIZES and not (after and after.argval == -1):
                found.size_reads.add(line)
    found.containers.difference_update(others)
    return found


@functools.cache
def _kind_of(file: str) -> str:
    if file.startswith(_TRUSTED_FOLDERS) or (name_if_installed(file) or "").startswith(_TRUSTED):
        return "trusted"
    return "standard" if file.startswith(_STANDARD) and not is_installed(file) else "checked"


def is_followed(code: CodeType) -> bool:
    """Whether it is the script's own code, or that of a library that is not known."""
    return _kind_of(code.co_filename) == "checked"


def _is_checked(frame: FrameType | None) -> bool:
    return frame is not None and is_followed(frame.f_code)


def _is_private(value: object, frame: FrameType) -> bool:
    """Whether changing it ends with the call. A write to a tensor's elements is an op, which is checked as one."""
    own = (frame.f_locals.get(name) for name in _read(frame.f_code).containers)
    return isinstance(value, torch.Tensor | torch.autograd.function.FunctionCtx) or any(value is each for each in own)


def _is_pure(function: Any, frame: FrameType) -> bool:
    owner, name = getattr(function, "__self__", None), function.__name__
    package = (getattr(function, "__module__", None) or type(owner).__module__).partition(".")[0]
    if package == "torch" or isinstance(owner, torch.Tensor):
        return not _TORCH_EFFECTS.fullmatch(name)
    if function is next:
        return "parameters" in frame.f_code.co_names
    if isinstance(owner, list | dict | set):
        return name in _PURE_METHODS or _is_private(owner, frame)
    is_constant = isinstance(owner, str | int | float | tuple | frozenset)
    return is_constant or package == "math" or function in _PURE_BUILTINS or _is_private(owner, frame)


class PythonWatch:
    """Calls `stop` with a reason before the first effect. `stop` raises, so the effect does not happen."""

    def __init__(self, stop: Callable[[str], NoReturn]) -> None:
        self._stop = stop
        self.has_read_sizes = False
        self.ran: dict[CodeType, dict[str, Any]] = {}  # the code that was checked, with its globals

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        kind = _kind_of(code.co_filename)
        if kind == "checked":
            self.ran[code] = frame.f_globals
            return self._on_line
        if code.co_qualname == "Module.__setattr__":
            self._stop("sets an attribute of a module")
        if _is_checked(frame.f_back):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if _TORCH_EFFECTS.fullmatch(code.co_name) or (kind == "standard" and package not in _PURE_STANDARD):
                self._stop(f"calls {code.co_qualname}")
        return None

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            code = _read(frame.f_code)
            self.has_read_sizes |= frame.f_lineno in code.size_reads
            for name in code.stores.get(frame.f_lineno, ()):
                if name is None or not _is_private(frame.f_locals.get(name), frame):
                    self._stop("keeps or changes something outside the call")
        return self._on_line

    def _on_native_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and _is_checked(frame) and not _is_pure(function, frame):
            self._stop(f"calls {function.__qualname__}")

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        # A collection would run other objects' finalizers, whose effects are not the module's.
        with no_collections(), tracing(self._on_call, self._on_native_call):
            yield


@contextlib.contextmanager
def tracing(trace: Any, profile: Any) -> Iterator[None]:
    """Sets this thread's trace and profile functions. A debugger or a profiler gets its own back afterwards."""
    before: tuple[Any, Any] = sys.gettrace(), sys.getprofile()
    sys.settrace(trace)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        sys.settrace(before[0])
        # cProfile's object is not a function, and has to install itself.
        before[1].enable() if hasattr(before[1], "enable") else sys.setprofile(before[1])
