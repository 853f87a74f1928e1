"""Runs the user's own optimizer on a few parameters at a time."""

from __future__ import annotations

import collections
import dataclasses
import re
from typing import Any

import torch

from memplan._torch.internals import unhooked_step

# One of an optimizer's `param_groups`, whose keys are the optimizer's own.
GroupSettings = dict[str, Any]
_SEPARABLE = re.compile("Ada(delta|factor|grad|m|mW|max)|A?SGD|Muon|[NR]Adam|RMSprop|Rprop")


def is_separable(optimizer: torch.optim.Optimizer) -> bool:
    """Whether each parameter's update is known to depend on that parameter alone."""
    kind = type(optimizer)
    known = bool(_SEPARABLE.fullmatch(kind.__name__)) and kind.__module__.startswith(
        ("torch.optim", "transformers.optimization")
    )
    return known and not any(group.get("differentiable") or group.get("capturable") for group in optimizer.param_groups)


def can_fuse(optimizer: torch.optim.Optimizer) -> bool:
    """Adam may use its fused kernel, unless the script has set `fused` or `foreach`."""
    unset = all(group.get("fused") is None and group.get("foreach") is None for group in optimizer.param_groups)
    real = all(p.is_floating_point() for group in optimizer.param_groups for p in group["params"])
    return isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) and unset and real


def settings_of(group: GroupSettings) -> GroupSettings:
    """Lists are copied, since a schedule may edit one such as `betas` in place."""
    return {key: list(value) if type(value) is list else value for key, value in group.items() if key != "params"}


def _copied_to_host(setting: Any) -> Any:
    if type(setting) in (tuple, list) and any(isinstance(each, torch.Tensor) for each in setting):
        return type(setting)(map(_copied_to_host, setting))
    return setting.to("cpu", copy=True) if isinstance(setting, torch.Tensor) else setting


@dataclasses.dataclass
class Update:
    """What the optimizer sees of one parameter: ordinary tensors, all on the device that runs the update."""

    group: int
    weight: torch.Tensor
    gradient: torch.Tensor
    state: dict[str, Any]


class PartialStep:
    """The optimizer's settings as they are now, to run later or on another thread."""

    def __init__(self, optimizer: torch.optim.Optimizer, fuse: bool) -> None:
        self._optimizer = object.__new__(type(optimizer))
        vars(self._optimizer).update({name: value for name, value in vars(optimizer).items() if name != "step"})
        self._groups = [settings_of(group) | ({"fused": True} if fuse else {}) for group in optimizer.param_groups]

    @property
    def unscales(self) -> bool:
        """Whether a GradScaler has left it to the fused kernel to unscale the gradients, which it does in place."""
        return getattr(self._optimizer, "grad_scale", None) is not None

    def copy_settings(self) -> None:
        """Copies the settings that are tensors, which a scheduler or a GradScaler may write to meanwhile."""
        for settings in (*self._groups, vars(self._optimizer)):
            settings.update({key: _copied_to_host(value) for key, value in settings.items()})

    def run(self, updates: list[Update]) -> None:
        optimizer, device = self._optimizer, updates[0].weight.device
        groups: list[GroupSettings] = [group | {"params": []} for group in self._groups]
        optimizer.state = collections.defaultdict(dict)
        for update in updates:
            update.weight.grad = update.gradient
            groups[update.group]["params"].append(update.weight)
            optimizer.state[update.weight] = update.state
            if groups[update.group].get("fused") and "step" in update.state:
                update.state["step"] = update.state["step"].to(device, torch.float32)
        # A GradScaler leaves these on a fused optimizer.
        for name in ("grad_scale", "found_inf"):
            if isinstance(value := getattr(optimizer, name, None), torch.Tensor):
                setattr(optimizer, name, value.to(device))
        optimizer.param_groups = [group for group in groups if group["params"]]
        try:
            unhooked_step(optimizer)
        finally:
            for update in updates:
                update.weight.grad = None
            optimizer.param_groups, optimizer.state = [], collections.defaultdict(dict)
