"""Lets a script build or load a model that is larger than the budget."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from memplan._executor.homes import DeviceHome, LooseHome
from memplan._executor.link import Link
from memplan._executor.ownership import owns_its_memory
from memplan._executor.paged import Paged
from memplan._executor.script_line import refusal
from memplan._executor.shared_hooks import SharedHooks
from memplan._executor.structure import is_pageable
from memplan._executor.weights import page_in, page_out
from memplan._torch.patches import intercept_moves


class Loader:
    """While `spills` is set, each large weight that reaches the GPU goes straight on to the host."""

    def __init__(self, link_for: Callable[[torch.device], Link]) -> None:
        self.link_for, self.spills = link_for, False
        self._waiting: list[tuple[weakref.ref[nn.Module], str]] = []
        _hooks.join(self)

    def spill(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        """A weight with an alias waits. Code that loads a checkpoint usually drops it before the next weight."""
        earlier, self._waiting = self._waiting, []
        for owner, key in earlier:
            if (alive := owner()) is not None and isinstance(weight := getattr(alive, key, None), nn.Parameter):
                self._try_to_spill(alive, key, weight)
        self._try_to_spill(module, name, parameter)

    def _try_to_spill(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_cuda or not is_pageable(module, parameter):
            return
        if owns_its_memory(parameter):
            page_out(parameter, self.link_for(parameter.device))
        else:
            self._waiting.append((weakref.ref(module), name))

    def move(self, model: nn.Module, device: torch.device) -> None:
        self.spills = True
        try:
            model.to(device)
        finally:
            self.spills = False

    def close(self) -> None:
        _hooks.leave(self)


def _spill(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    for loader in _hooks.members:
        if loader.spills and parameter is not None:
            loader.spill(module, name, parameter)
            return


def _move(
    original: Callable[..., Any], module: nn.Module, convert: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    for parameter in module.parameters(recurse=False):
        if isinstance(parameter, Paged):
            sample = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
            converted = convert(sample)
            if (converted.dtype, converted.device) == (sample.dtype, sample.device) and parameter.dim() < 4:
                continue
            if isinstance(parameter.place.home, LooseHome | DeviceHome):
                page_in(parameter)
            elif converted is not sample:
                raise refusal("the plan keeps this model's weights on the host: remove the plan before converting it")
    result = original(module, convert, *args, **kwargs)
    for name, parameter in module.named_parameters(recurse=False):
        _spill(module, name, parameter)
    return result


_hooks = SharedHooks[Loader](
    lambda: [intercept_moves(_move), nn.modules.module.register_module_parameter_registration_hook(_spill).remove]
)
