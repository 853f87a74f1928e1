"""The owner of each patch that memplan puts on torch. Plans, profiles and the tracer all join these, in any order.

Each function takes an interceptor, which gets the patched function first and then its arguments. It returns the
function that removes the interceptor again.
"""

from __future__ import annotations

import torch
from torch import nn
from torch.optim import Optimizer

from memplan._base.patching import Chain, Function, Undo, intercept


def intercept_calls(module: nn.Module, interceptor: Function) -> Undo:
    """Goes around the calls of one module. Unlike a hook, it is left out of the module's copies and pickles."""
    # Module.__call__ runs this attribute if it is set. Module.compile() is its only other user.
    compiled = module._compiled_call_impl
    if isinstance(compiled, Chain):
        return compiled.join(interceptor)

    def restore() -> None:
        if module._compiled_call_impl is chain:
            module._compiled_call_impl = compiled

    chain = module._compiled_call_impl = Chain(compiled or module._call_impl, restore)
    return chain.join(interceptor)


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
