"""Lets a step that was written for a model on the CPU or the meta device run with that model on the GPU."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from memplan._native import _tracer
from memplan._worker.device.tensors import keep_in_backward

_GPU = torch.device("cuda", 0)
# These take tensors on different devices on purpose.
_CROSS_DEVICE = {"copy_", "to", "type_as", "__getitem__", "__setitem__", "ctc_loss", "backward", "__get__", "__set__"}


class Relocation(TorchFunctionMode):
    """The model's own device comes to mean the GPU, and a host tensor moves there when it meets a GPU one."""

    def __init__(self, home: torch.device) -> None:
        super().__init__()
        self._home = home
        self._copies = WeakIdKeyDictionary()
        # A checkpoint runs its function again there.
        keep_in_backward(self)
        _tracer.assume(f"The model is on {home}, which is taken to stand for the GPU, as are the step's tensors there.")

    def _device(self, value: object) -> object:
        return _GPU if isinstance(value, str | torch.device) and torch.device(value) == self._home else value

    def _moved(self, value: object) -> object:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))  # type: ignore[call-arg, call-overload]
        if not isinstance(value, torch.Tensor) or not value.is_cpu or value.dim() == 0:
            return value
        if value.requires_grad:
            return value.to(_GPU)
        if value not in self._copies:
            self._copies[value] = value.to(_GPU)
        return self._copies[value]

    def __torch_function__(
        self, function: Callable[..., Any], _: Collection[type], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        frame = sys._getframe(1)
        while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # another mode, passing the call on
            frame = frame.f_back
        caller = frame.f_globals.get("__name__", "")
        # torch's optimizers, data loaders and RNNs put tensors on the CPU on purpose.
        if caller.startswith(("torch.optim", "torch.utils", "torch.nn.utils", "torch.nn.modules.rnn", "memplan.")):
            return function(*args, **kwargs)
        if "device" in kwargs:
            kwargs["device"] = self._device(kwargs["device"])
        if name == "to":
            args = tuple(map(self._device, args))
        if name not in _CROSS_DEVICE and any(map(_is_on_gpu, (*args, *kwargs.values()))):
            args = tuple(map(self._moved, args))
            kwargs = {key: self._moved(value) for key, value in kwargs.items()}
        return function(*args, **kwargs)


def _is_on_gpu(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_on_gpu, value))
    return isinstance(value, torch.Tensor) and value.is_cuda
