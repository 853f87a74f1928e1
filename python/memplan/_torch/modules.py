"""Whether a module's call does what its class says, which takes torch's private names to tell."""

from __future__ import annotations

from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.parallel import DistributedDataParallel

from memplan._torch.patches import has_compiled_call

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_global_hooks() -> bool:
    return any(getattr(every_module, f"_global{kind}") for kind in _HOOKS)


def runs_hooks(module: nn.Module) -> bool:
    """Whether a call of it runs a hook of any kind, its own or a global one."""
    return has_global_hooks() or any(getattr(module, kind) for kind in _HOOKS)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a call of it is exactly F.linear of its own weight and bias."""
    kind = type(module)
    # Comparing with nn.Linear.forward would miss a library that has replaced that very attribute.
    forward_is_torchs = getattr(kind.forward, "__globals__", None) is vars(nn.modules.linear)
    return (
        isinstance(module, nn.Linear)
        and kind.forward is nn.Linear.forward
        and forward_is_torchs
        and kind.__call__ is nn.Module.__call__
        and kind._call_impl is nn.Module._call_impl
        and vars(module).keys().isdisjoint(("forward", "_call_impl"))
        and not runs_hooks(module)
    )


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that torch.compile was given, if this is its result."""
    original = module._modules.get("_orig_mod")
    return module if original is None else original


def compiled_parts(model: nn.Module) -> set[int]:
    """The ids of the modules and parameters that lie inside a module which the script has compiled."""
    parts: set[int] = set()
    for module in model.modules():
        has_compiled_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        if uncompiled(module) is not module or has_compiled_call(module) or has_compiled_forward:
            parts.update(id(each) for each in (*module.modules(), *module.parameters()) if each is not module)
    return parts


def data_parallel_around(module: nn.Module) -> DistributedDataParallel | None:
    """The wrapper that this module is, or inside whose forward pass it is being called."""
    own = uncompiled(module)
    return own if isinstance(own, DistributedDataParallel) else DistributedDataParallel._active_ddp_module


def children_of(modules: list[nn.Module]) -> list[nn.Module | None]:
    """The children of them all. It is much faster than children(), so it can run at every forward pass."""
    return [child for module in modules for child in module._modules.values()]
