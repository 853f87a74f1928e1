"""Watches one forward pass, to learn whether a pipeline can cut between the layers."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from memplan._formats.codec import convert
from memplan._formats.layouts import HiddenState
from memplan._torch.internals import tree_leaves


def _first(output: Any) -> Any:
    return output[0] if type(output) is tuple and output else output


class Chain:
    """Part 0 is what comes before the first layer, each layer is a part, and so is what follows the last."""

    def __init__(
        self, model: nn.Module, layers: Collection[nn.Module], compute_loss: Callable[[], torch.Tensor]
    ) -> None:
        self._layers = set(layers)
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self.calls: list[nn.Module] = []
        self.hidden_bytes = 0
        self.tuple_length = 0  # of a layer's result, if that is a tuple
        self.layers_before: dict[nn.Module, set[int]] = collections.defaultdict(set)  # each call of a module
        self.parts_of: dict[torch.Tensor, set[int]] = collections.defaultdict(set)  # that use a parameter
        hooks = [module.register_forward_hook(self._after) for module in model.modules()]
        # The graph shows where values flow only if they need gradients.
        frozen = [p.requires_grad_() for p in model.parameters() if p.is_floating_point() and not p.requires_grad]
        try:
            self.obstacle = self._find_obstacle(compute_loss())
        finally:
            for hook in hooks:
                hook.remove()
            for parameter in frozen:
                parameter.requires_grad_(False)
        self.hidden = None
        if not self.obstacle:
            dtype = str(self._outputs[0].dtype).removeprefix("torch.")
            self.hidden = convert({"shape": list(self._outputs[0].shape), "dtype": dtype}, HiddenState, "hidden_state")
        self._inputs, self._outputs = [], []

    def _after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.layers_before[module].add(len(self.calls))
        if module in self._layers:
            self.calls.append(module)
            self._inputs.append(args[0] if args else None)
            self._outputs.append(_first(output))
            self.tuple_length = len(output) if type(output) is tuple else 0
            sizes = [leaf.nbytes for leaf in tree_leaves((args[:1], output)) if isinstance(leaf, torch.Tensor)]
            self.hidden_bytes = max([self.hidden_bytes, *sizes])

    def _find_obstacle(self, loss: torch.Tensor) -> str | None:
        inputs, outputs = self._inputs, self._outputs
        if not self.calls or len(set(self.calls)) < len(self.calls):
            return "the model has no list of layers that each run once"
        if not all(type(each) is torch.Tensor and each.is_floating_point() for each in inputs + outputs):
            return "its layers do not take and return a hidden state first"
        if any(after is not before for before, after in zip(outputs, inputs[1:], strict=False)):
            return "its layers do not feed each other in one chain"
        if not self._follow_gradients([each.grad_fn for each in (inputs[0], *outputs, loss)]):
            return "more than the hidden state passes between its layers"
        if len({(each.shape, each.dtype) for each in outputs}) > 1 or outputs[0].shape[:1] != (1,):
            return "its hidden states differ in shape, or do not have the rows of the batch first"
        return None

    def _follow_gradients(self, ends: list[Any]) -> bool:
        """Whether they flow back through each of these graph nodes in turn, and by no other way."""
        owners: dict[Any, int] = {}
        for part, end in enumerate(ends):
            stack = [end]
            while stack:
                node = stack.pop()
                if node is None or (part and node is ends[part - 1]) or owners.get(node) == part:
                    continue
                if hasattr(node, "variable"):
                    self.parts_of[node.variable].add(part)
                elif owners.setdefault(node, part) != part:
                    return False
                stack += [parent for parent, _ in node.next_functions]
        return True
