"""Copies a model, its optimizer and a step to the worker: structure and small values, but no weights."""

from __future__ import annotations

import dataclasses
import io
import itertools
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from memplan._base.errors import BadInput, Unsupported
from memplan._base.sources import is_installed
from memplan._torch.internals import leaf_of_kind

# The tracer keeps no larger values on the device; the host may hold a small data set.
_MAX_FLOAT_BYTES = 256 << 10
_MAX_INTEGER_BYTES = 16 << 20
_MAX_HOST_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Switches:
    """The caller's global settings that change what a step allocates."""

    default_dtype: torch.dtype
    deterministic: tuple[bool, bool]
    cudnn: dict[str, bool]
    attention: dict[str, bool]
    precision: dict[str, str]

    @staticmethod
    def _precision_holders() -> dict[str, Any]:
        cudnn: Any = torch.backends.cudnn
        return {"matmul": torch.backends.cuda.matmul, "conv": cudnn.conv, "rnn": cudnn.rnn}

    @staticmethod
    def current() -> Switches:
        backends = ("flash", "mem_efficient", "math", "cudnn")
        return Switches(
            torch.get_default_dtype(),
            (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
            {name: getattr(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
            {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in backends},
            {name: holder.fp32_precision for name, holder in Switches._precision_holders().items()},
        )

    def apply(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        for name, value in self.cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        for name, value in self.attention.items():
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(value)
        for name, holder in self._precision_holders().items():
            if holder.fp32_precision != self.precision[name]:
                holder.fp32_precision = self.precision[name]


@dataclasses.dataclass(frozen=True)
class Parcel:
    # In the order in which their tensors are allocated.
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer | None
    step: Callable[..., object]
    home: torch.device  # the model's device in the caller
    switches: Switches


@dataclasses.dataclass(frozen=True)
class StorageSpec:
    """What the worker needs to make one of the parcel's storages."""

    size: int
    on_gpu: bool
    is_float: bool
    moves_with_model: bool  # a large weight or gradient of a model that is not on a GPU yet
    contents: bytearray | None  # None if they are too large to be worth copying


def _make_storage(spec: StorageSpec) -> torch.UntypedStorage:
    raise AssertionError("unpack() puts the worker's own function in the place of this one")


class _Memory:
    """Unpickles as a storage, once however many tensors share it."""

    def __init__(self, tensor: torch.Tensor, on_gpu: bool, moves_with_model: bool) -> None:
        self.storage = tensor.untyped_storage()
        self.on_gpu, self.moves_with_model = on_gpu, moves_with_model
        self.is_float = tensor.is_floating_point() or tensor.is_complex()

    def __reduce__(self) -> tuple[Any, ...]:
        size = self.storage.nbytes()
        limit = (_MAX_FLOAT_BYTES if self.is_float else _MAX_INTEGER_BYTES) if self.on_gpu else _MAX_HOST_BYTES
        moves = self.moves_with_model and self.on_gpu and self.is_float and size > limit
        contents = None
        if 0 < size <= limit and self.storage.device.type != "meta":
            contents = bytearray(size)
            torch.frombuffer(contents, dtype=torch.uint8).untyped_storage().copy_(self.storage)
        return _make_storage, (StorageSpec(size, self.on_gpu, self.is_float, moves, contents),)


def _make_tensor(
    kind: type[torch.Tensor], storage: torch.UntypedStorage, dtype: torch.dtype, view: tuple[Any, ...], trains: bool
) -> torch.Tensor:
    return leaf_of_kind(kind, torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view), trains)


def _restore_tensor(tensor: torch.Tensor, state: tuple[Any, ...]) -> None:
    attributes, tensor.grad, gradient_hooks, accumulation_hooks = state
    vars(tensor).update(attributes)
    for hook in gradient_hooks:
        tensor.register_hook(hook)
    for hook in accumulation_hooks:
        tensor.register_post_accumulate_grad_hook(hook)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, model: torch.nn.Module) -> None:
        super().__init__(file)
        own = list(itertools.chain(model.parameters(), model.buffers()))
        self.home = own[0].device if own else torch.device("cpu")
        self.modules: set[str] = set()
        self._own = set(map(id, own))
        weights = [] if self.home.type == "cuda" else list(model.parameters())
        self._moving = {id(each) for weight in weights for each in (weight, weight.grad)}
        self._memories: dict[int, _Memory] = {}

    def _belongs_on_gpu(self, tensor: torch.Tensor) -> bool:
        if tensor.device.type != "cpu":
            return True
        # Optimizers keep their step counts on the CPU as scalars.
        return self.home.type == "cpu" and (tensor.dim() > 0 or id(tensor) in self._own)

    def _reduce_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        wraps_others = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or wraps_others:
            raise Unsupported(
                f"memplan.trace copies only dense tensors, not this {type(tensor).__name__}: trace the script"
            )
        if torch.nn.parameter.is_lazy(tensor):
            raise BadInput("the model has lazy parameters: call it once first")
        memory = _Memory(tensor, self._belongs_on_gpu(tensor), id(tensor) in self._moving)
        memory = self._memories.setdefault(id(memory.storage), memory)
        view = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        hooks = [list((found or {}).values()) for found in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)]
        state = (vars(tensor), tensor.grad if tensor.is_leaf else None, *hooks)
        return (
            _make_tensor,
            (type(tensor), memory, tensor.dtype, view, tensor.requires_grad),
            state,
            None,
            None,
            _restore_tensor,
        )

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, types.CodeType):
            # Cloudpickle may drop the name of the code's file, which reports need for their lines.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | types.FunctionType):
            self.modules.add(value.__module__)
        return super().reducer_override(value)


def pack(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, step: Callable[..., object]
) -> tuple[bytes, list[str]]:
    """The pickled Parcel, and the installed modules that unpickling it will import."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, model)
    try:
        pickler.dump(Parcel(model, optimizer, step, pickler.home, Switches.current()))
    except (pickle.PicklingError, TypeError, AttributeError, NotImplementedError) as error:
        raise BadInput(
            f"cannot copy the model, optimizer and step to the tracer's process: {error}. Let the step use only the "
            "model, the optimizer and tensors, or trace the whole script with `memplan trace`"
        ) from error
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in pickler.modules if name != "__main__"}
    return buffer.getvalue(), sorted(name for name, file in files.items() if file and is_installed(file))


def unpack(payload: bytes, make_storage: Callable[[StorageSpec], torch.UntypedStorage]) -> Parcel:
    """Only for a payload that `pack` made in memplan's own process: unpickling runs code."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return make_storage if found is _make_storage else found

    return Unpickler(io.BytesIO(payload)).load()  # type: ignore[no-any-return]
