"""Follows a forward pass op by op, and names each op and each tensor's contents within its segment."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Container, Iterator
from typing import Any

import torch

from memplan._executor.torch_internals import (
    StorageWeakRef,
    TorchDispatchMode,
    storage_id,
    tensors_in,
    version,
    written_arguments,
    written_tensors,
)

_NOT_REPEATABLE = ("empty", "new_empty", "resize", "set_", "_cudnn_rnn", "_local_scalar", "lift", "record_stream")


@dataclasses.dataclass(frozen=True)
class OpFacts:
    name: str
    is_view: bool
    writes: bool
    is_random: bool
    is_repeatable: bool


@functools.cache
def facts_of(op: Any) -> OpFacts:
    name, written = op.overloadpacket.__name__, written_arguments(op)
    unsteady = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view} & set(op.tags)
    repeatable = op.namespace == "aten" and not unsteady and not name.startswith(_NOT_REPEATABLE)
    return OpFacts(
        name,
        op.is_view or name == "_unsafe_view",
        bool(written),
        torch.Tag.nondeterministic_seeded in op.tags,
        repeatable and all(index == 0 for index, _ in written),
    )


class Value:
    """The contents of one storage, until something writes to it."""

    __slots__ = ("__weakref__", "guard", "held", "index", "key", "recipe", "version")

    def __init__(self, key: str, tensor: torch.Tensor, version: int) -> None:
        self.key, self.version = key, version
        # Keeps the storage's id from being reused, but not its memory.
        self.guard = StorageWeakRef(tensor.untyped_storage())
        self.held: Any = None
        self.recipe: Any = None
        self.index = -1


@dataclasses.dataclass(slots=True)
class Call:
    key: str
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[tuple[torch.Tensor, Value | None]]
    target: Value | None  # what it overwrites
    can_repeat: bool


class Tape(TorchDispatchMode):
    """The keys are those of a plan's segments: see docs/formats.md."""

    def __init__(self, device: torch.device, persistent: set[int]) -> None:
        super().__init__()
        self.device = device
        self.persistent = persistent  # the storages of parameters and buffers
        self.followed: Container[str] | None = None  # the ops that matter in this segment, if not all
        self._values: dict[int, Value] = {}
        self._counts: dict[str, int] = {}

    def begin_segment(self, name: str) -> None:
        self._values, self._counts = {}, {}

    def end_segment(self, is_last: bool) -> None:
        self._values = {}

    def pack(self, tensor: torch.Tensor) -> Any:
        """The result's unpack() gives the tensor back."""
        raise NotImplementedError

    def run(self, call: Call) -> Any:
        raise NotImplementedError

    def before_write(self, tensor: torch.Tensor) -> None:
        pass

    @contextlib.contextmanager
    def recording(self, name: str) -> Iterator[None]:
        self.begin_segment(name)
        try:
            with torch.autograd.graph.saved_tensors_hooks(self.pack, lambda packed: packed.unpack()), self:
                yield
        finally:
            self.end_segment(is_last=True)

    def next_key(self, name: str) -> str:
        count = self._counts.get(name, 0)
        self._counts[name] = count + 1
        return f"{name}#{count}"

    def is_plain(self, tensor: torch.Tensor) -> bool:
        """Whether its storage and strides say all there is to it."""
        return (
            type(tensor) in (torch.Tensor, torch.nn.Parameter)
            and tensor.device == self.device
            and tensor.layout is torch.strided
            and not (
                tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_inference()
            )
            and tensor.numel() > 0
        )

    def value_of(self, tensor: torch.Tensor, key: str) -> Value | None:
        if not self.is_plain(tensor):
            return None
        value = self._values.get(identity := storage_id(tensor))
        if value is None or value.version != version(tensor):
            value = self._values[identity] = Value(key, tensor, version(tensor))
        return value

    def outputs_of(self, call: Call, result: Any) -> list[tuple[int, torch.Tensor, Value]]:
        """The new values, each with its place among the results."""
        outputs = []
        for index, tensor in enumerate(tensors_in(result if isinstance(result, list | tuple) else [result])):
            if not self.is_plain(tensor):
                continue
            known = self._values.get(identity := storage_id(tensor))
            if known is None or known is call.target:
                # Autograd counts a write after the op has returned.
                value = Value(
                    f"{call.key}.{index}" if index else call.key, tensor, version(tensor) + (known is not None)
                )
                self._values[identity] = value
                outputs.append((index, tensor, value))
        return outputs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = facts_of(op), kwargs or {}
        if facts.is_view:
            return op(*args, **kwargs)
        key, written = self.next_key(facts.name), []
        if facts.writes:
            written = [tensor for tensor in written_tensors(op, args, kwargs) if self.is_plain(tensor)]
            for tensor in written:
                self.before_write(tensor)
        if self.followed is not None and key not in self.followed:
            return op(*args, **kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        inputs = [(tensor, self.value_of(tensor, f"{key}<{index}")) for index, tensor in enumerate(tensors)]
        target = self._values[storage_id(written[0])] if written else None
        # With gradients off, this may be a custom function, whose own kernels write unseen.
        can_repeat = facts.is_repeatable and torch.is_grad_enabled() and kwargs.get("generator") is None
        return self.run(Call(key, op, args, kwargs, inputs, target, can_repeat and facts.writes == bool(written)))
