"""Small functions over torch's private names, for tensors, ops, modules and optimizers."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _foreach_utils, _python_dispatch
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_leaves, tree_map, tree_map_only
from torch.utils.hooks import RemovableHandle

__all__ = [
    "StorageWeakRef",
    "keystr",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

_C: Any = torch._C  # its stubs lack some names
no_torch_function: Any = torch._C._disabled_torch_function_impl
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
_CUDA = _C._autograd.DeviceType.CUDA.value
_TAPE = _C.DispatchKeySet(_C._parse_dispatch_key("TESTING_ONLY_GenericMode"))  # kKey in tape/dispatch.h


storage_id: Callable[[torch.Tensor], int] = _C._storage_address


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """These never run inside compiled code, and the guard against compilation costs more than most ops do."""
        return False


def current_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def stream_with_id(device: torch.device, stream_id: int) -> int:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device.index, device_type=_CUDA).cuda_stream


def is_dense(tensor: torch.Tensor) -> bool:
    """The usual layouts come first, since torch's general check takes longer than a small chunk's update."""
    is_usual = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return is_usual or is_non_overlapping_and_dense_or_false(tensor)


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def tensors_on_storage(tensor: torch.Tensor) -> int:
    """How many tensors share its memory, itself included."""
    storage = tensor.untyped_storage()  # this object counts as a user too
    return torch._C._storage_Use_Count(storage._cdata) - 1


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Torch's own `tensor.data = value`, for a subclass that overrides it."""
    _C.TensorBase.data.__set__(tensor, value)


def inner_names(value: Any) -> list[str]:
    """The attributes in which a tensor subclass keeps its data, if it says so."""
    is_wrapper = type(value) is not torch.Tensor and hasattr(type(value), "__tensor_flatten__")
    return list(value.__tensor_flatten__()[0]) if is_wrapper else []


def with_inner(tensor: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Another tensor of that subclass, around its converted inner tensors."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: convert(getattr(tensor, name)) for name in names}
    return tensor.__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())  # type: ignore[no-any-return]


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def handles_of(tensors: list[torch.Tensor]) -> list[int]:
    with torch._C.DisableTorchFunction():
        return [tensor._cdata for tensor in tensors]


def with_handle(use: Callable[[int], Any], tensor: torch.Tensor) -> Any:
    """A subclass may stand for another tensor, which has to outlive the use of its handle."""
    if not torch.overrides.has_torch_function_unary(tensor):
        return use(tensor._cdata)
    detached = tensor.detach()
    return use(*handles_of([detached]))


def view_of(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, sizes: Sequence[int], strides: Sequence[int]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, sizes, strides)


def handle_of(tensor: torch.Tensor) -> int:
    """For a tensor whose class has no __torch_function__ of its own."""
    return tensor._cdata


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """No tape, dispatch mode, autocast or autograd sees what runs inside."""
    modes = _python_dispatch._disable_current_modes if _C._len_torch_dispatch_stack() else contextlib.nullcontext
    with modes(), off_the_tape(), torch._C._DisableAutocast(), torch.set_grad_enabled(False):
        yield


def off_the_tape() -> contextlib.AbstractContextManager[None]:
    return _C._ExcludeDispatchKeyGuard(_TAPE)  # type: ignore[no-any-return]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def saved_tensor_hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def has_saved_tensor_hooks() -> bool:
    return saved_tensor_hooks() is not None or not _C._autograd._saved_tensors_hooks_is_enabled()


def without_function_mode(kind: type) -> contextlib.AbstractContextManager[Any]:
    """Lifts the innermost mode, if it is of this kind."""
    is_on = isinstance(torch.overrides._get_current_function_mode(), kind)
    return torch.overrides._pop_mode_temporarily() if is_on else contextlib.nullcontext()


@functools.cache
def is_view(op: Any) -> bool:
    return bool(op.is_view or op is torch.ops.aten._unsafe_view.default)


@functools.cache
def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    return tuple(
        (i, each.name) for i, each in enumerate(op._schema.arguments) if each.alias_info and each.alias_info.is_write
    )


def argument_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """None if the call leaves it out."""
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)).get(name, kwargs.get(name))


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def written_tensors(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    written = [args[i] if i < len(args) else kwargs.get(name) for i, name in written_arguments(op)]
    return tensors_in(written)


def wrapper(cls: type, like: torch.Tensor, device: torch.device) -> Any:
    """A tensor with the same metadata and no memory."""
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def leaf_of_kind(kind: type[torch.Tensor], tensor: torch.Tensor, trains: bool) -> torch.Tensor:
    """as_subclass would make a view, whose base keeps the memory when a plan moves the weight to the host."""
    return torch.Tensor._make_subclass(kind, tensor, trains)


def scale_in_place(tensor: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """As mul_ by a tensor of one number, whose kernel cannot use vector loads because it broadcasts."""
    torch._foreach_mul_([tensor], factor.to(tensor.dtype))
    return tensor


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """So that clipping and optimizers take the same kernels as for plain tensors."""
    _foreach_utils._foreach_supported_types.append(cls)
    importlib.import_module("torch.optim.optimizer")._foreach_supported_types.append(cls)


def become(parameter: torch.Tensor, other: torch.Tensor, kind: type[torch.Tensor]) -> None:
    """Turns a parameter into `other` in place, so that every reference to it follows. `other` is used up."""
    gradient = parameter.grad
    torch._C._swap_tensor_impl(parameter, other.requires_grad_(parameter.requires_grad))
    parameter.__class__ = kind
    vars(parameter).update(vars(other), _is_param=True)
    if type(other) is torch.Tensor:
        del vars(parameter)["_is_param"], vars(parameter)["place"]
    parameter.grad = gradient
    # The hooks stay on the Python object, but autograd calls them only once they are assigned again.
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers, far sooner than parameters() gives them."""
    return [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def has_gradient_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Other than memplan's own."""
    hooks = (*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values())
    return not all(str(getattr(hook, "__module__", "")).startswith("memplan.") for hook in hooks)


def _hooks_beside(handle: RemovableHandle) -> Any:
    """The dictionary that holds this hook, in the order of their calls."""
    return handle.hooks_dict_ref()


def runs_alone(handle: RemovableHandle) -> bool:
    return len(_hooks_beside(handle)) < 2


def run_last(handle: RemovableHandle) -> None:
    """For an optimizer's hooks, not for autograd's."""
    _hooks_beside(handle).move_to_end(handle.id)


def run_first(handle: RemovableHandle) -> None:
    """For an optimizer's hooks, not for autograd's."""
    _hooks_beside(handle).move_to_end(handle.id, last=False)


def unhooked_step(optimizer: torch.optim.Optimizer) -> None:
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def on_state_dict(module: nn.Module, hook: Callable[..., None]) -> Callable[[], None]:
    return module._register_state_dict_hook(hook).remove  # type: ignore[no-any-return]


def when_cuda_starts(action: Callable[[], object]) -> None:
    torch.cuda._lazy_call(action)


def convert_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """As .to() does, but a tied parameter stays tied whatever the devices."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        module._apply(convert)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)
