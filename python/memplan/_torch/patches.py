"""The owner of each patch that memplan puts on torch. Plans, profiles and the tracer all join these, in any order.

Each `intercept_` function takes an interceptor, which gets the patched function first and then its arguments. It
returns the function that removes the interceptor again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memplan._base.patching import Chain, Function, Undo, intercept, replace


class _Calls(Chain):
    """One module's interceptors, kept in `_compiled_call_impl`, which Module.__call__ runs if it is set."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.compiled = module, module._compiled_call_impl
        super().__init__(self._call_module, self._put_back)

    def _call_module(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.compiled or self._module._call_impl)(*args, **kwargs)

    def _put_back(self) -> None:
        if self._module._compiled_call_impl is self:
            self._module._compiled_call_impl = self.compiled


def _compile_inside_chain(compile_module: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Module.compile() writes to the attribute that holds the interceptors, and would drop them."""
    calls = module._compiled_call_impl
    compile_module(module, *args, **kwargs)
    if isinstance(calls, _Calls):
        calls.compiled, module._compiled_call_impl = module._compiled_call_impl, calls


@functools.cache
def _survive_compilation() -> None:
    intercept(nn.Module, "compile", _compile_inside_chain)


def intercept_calls(module: nn.Module, interceptor: Function) -> Undo:
    """Goes around the calls of one module. Unlike a hook, it is left out of the module's copies and pickles."""
    _survive_compilation()
    calls = module._compiled_call_impl
    if not isinstance(calls, _Calls):
        calls = module._compiled_call_impl = _Calls(module)
    return calls.join(interceptor)


def has_compiled_call(module: nn.Module) -> bool:
    """Whether Module.compile() was called on it."""
    calls = module._compiled_call_impl
    return (calls.compiled if isinstance(calls, _Calls) else calls) is not None


def intercept_every_call(interceptor: Function) -> Undo:
    """Goes around the calls of all modules. The module is the first of the arguments."""
    return intercept(nn.Module, "__call__", interceptor)


def intercept_moves(interceptor: Function) -> Undo:
    """Goes around the method behind .to(), .cuda() and .half(), which calls itself for each child."""
    return intercept(nn.Module, "_apply", interceptor)


def intercept_new_optimizers(interceptor: Function) -> Undo:
    return intercept(Optimizer, "__init__", interceptor)


def intercept_backward(interceptor: Function) -> Undo:
    """Goes around torch.autograd.backward, which Tensor.backward calls."""
    return intercept(torch.autograd, "backward", interceptor)


@functools.cache
def _applying_functions() -> Chain:
    """Function.apply ends in a call of its parent's, so this also reaches an `apply` that was looked up earlier."""
    parent: Any = torch.autograd.function._SingleLevelFunction
    chain = Chain(lambda kind, *args, **kwargs: super(parent, kind).apply(*args, **kwargs), lambda: None)
    parent.apply = classmethod(lambda kind, *args, **kwargs: chain.call(kind, *args, **kwargs))
    return chain


def intercept_functions(interceptor: Function) -> Undo:
    """Goes around the `apply` of every custom autograd Function. Its class is the first of the arguments."""
    return _applying_functions().join(interceptor)


def report_data_uses(on_get: Callable[[torch.Tensor], None], on_set: Callable[[torch.Tensor], None]) -> Undo:
    """`on_get` is given each result of `.data`, and `on_set` each tensor whose `.data` is about to be replaced."""
    original: Any = torch.Tensor.data

    class Data:
        def __get__(self, tensor: torch.Tensor | None, kind: type | None = None) -> Any:
            # Torch looks the descriptor up on the class to pass it to __torch_function__, and needs its own.
            if tensor is None:
                return original
            on_get(alias := original.__get__(tensor))
            return alias

        def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
            on_set(tensor)
            original.__set__(tensor, value)

    replace(torch.Tensor, data=Data())
    return lambda: delattr(torch.Tensor, "data")
