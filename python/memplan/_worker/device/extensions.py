"""Sends the calls of a compiled extension through one op, so that `calibrate` can measure them as it does any other.

The op takes the call's tensors, and a JSON text with its other arguments. It returns new tensors, and a text that says
how the function's result is made of those and of its own operands.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import sys
import types
from typing import Any
from urllib.parse import quote, unquote

import torch

from memplan._base.errors import Unsupported
from memplan._base.patching import Function
from memplan._native import _tracer
from memplan._worker.device.kernels import device_tensors, record_kernel

_library = torch.library.Library("extension", "DEF")
_library.define("call(str function, str arguments, Tensor[] tensors) -> (Tensor[], str)")

# The compiled modules that were imported, by their files.
_modules: dict[str, str] = {}


def loaded_files() -> dict[str, str]:
    return dict.fromkeys(torch.ops.loaded_libraries, "") | _modules


def _describe(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Plain data for `value`. Its tensors are added to `tensors`, unless they are there, and named by their places."""
    if isinstance(value, torch.Tensor):
        if not any(value is each for each in tensors):
            tensors.append(value)
        return {"tensor": [value is each for each in tensors].index(True)}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_describe(each, tensors) for each in value]}
    if isinstance(value, dict):
        return {"dict": {key: _describe(each, tensors) for key, each in value.items()}}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, float):
        # Otherwise a learning rate, for one, would make each step's call a new one.
        return value if value in (0, 1) else 0.5
    if value is None or isinstance(value, int | str):
        return value
    raise Unsupported(f"a compiled kernel that takes or gives a {type(value).__name__} needs an adapter")


def _rebuild(described: Any, tensors: list[torch.Tensor]) -> Any:
    if not isinstance(described, dict):
        return described
    ((kind, held),) = described.items()
    if kind == "tensor":
        return tensors[held]
    if kind == "dtype":
        return getattr(torch, held)
    if kind == "dict":
        return {key: _rebuild(each, tensors) for key, each in held.items()}
    return (list if kind == "list" else tuple)(_rebuild(each, tensors) for each in held)


def _as_text(described: Any) -> str:
    """The cache's notation has no way to write a quotation mark inside a text."""
    return quote(json.dumps(described, separators=(",", ":")), safe="{}[]:,")


def _refuse(function: str, *_: Any) -> None:
    _tracer.refuse(
        f"{function} is a compiled CUDA kernel with no shape rule: run `memplan calibrate` on the script, on a GPU. Or "
        "wrap it in torch.library.custom_op, with register_fake, or use the library's plain PyTorch path"
    )


def _traced(name: str, function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not device_tensors(args, kwargs):
            return function(*args, **kwargs)
        operands: list[torch.Tensor] = []
        arguments = _as_text(_describe([args, kwargs], operands))
        with torch.no_grad():
            made, result = torch.ops.extension.call.default(name, arguments, operands)
        # Which operands it writes to is not known. Integers are usually lengths and indices, which it only reads.
        record_kernel(name, writes=[each for each in operands if each.is_floating_point()], is_exact=True)
        return _rebuild(json.loads(unquote(result)), [*operands, *made])

    return call


def guard(module: types.ModuleType, file: str) -> None:
    """For the tracer, once a module that may launch kernels has been imported."""
    _modules[file] = module.__name__
    for name, value in list(vars(module).items()):
        if isinstance(value, types.BuiltinFunctionType):
            setattr(module, name, _traced(f"{module.__name__}.{name}", value))


def _run(function: str, arguments: str, operands: list[torch.Tensor]) -> tuple[list[torch.Tensor], str]:
    module, _, name = function.rpartition(".")
    args, kwargs = _rebuild(json.loads(unquote(arguments)), operands)
    tensors = list(operands)
    result = _describe(getattr(sys.modules[module], name)(*args, **kwargs), tensors)
    made = tensors[len(operands) :]
    if {each.untyped_storage().data_ptr() for each in made if each.numel()} & {each.data_ptr() for each in operands}:
        raise Unsupported("a compiled kernel that returns a view of its operand needs an adapter")
    return made, _as_text(result)


def run_on(device: torch.device) -> None:
    """For the probe, which makes the real calls."""
    _library.impl("call", _run, device.type.upper())


@functools.cache
def load(file: str, name: str) -> None:
    """For the probe. A module is loaded from its file alone, so none of its package's Python runs."""
    spec = importlib.util.spec_from_file_location(name, file) if name else None
    if spec and spec.loader:
        spec.loader.exec_module(sys.modules.setdefault(name, importlib.util.module_from_spec(spec)))
    else:
        torch.ops.load_library(file)


_library.impl("call", _refuse, "Meta")
