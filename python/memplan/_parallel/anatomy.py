"""Finds a model's layers, and whether a pipeline can cut between them, by watching one forward pass."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from memplan._executor import structure
from memplan._executor.torch_internals import tree_leaves
from memplan._parallel.tensor_plan import divisors_needed, read_tensor_plan

Fields = dict[str, Any]


def _candidate_layers(model: nn.Module) -> list[nn.Module]:
    blocks = list(structure.blocks_of(model))
    listed = {id(child) for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential) for child in m}
    composite = [block for block in blocks if structure.is_composite(block)]
    if inside := [block for block in composite if id(block) in listed]:
        return inside
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and any(map(structure.is_composite, m))]
    return list(lists[0]) if lists else composite


def _first(output: Any) -> Any:
    return output[0] if type(output) is tuple and output else output


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _is_chain(ends: list[Any]) -> bool:
    """Whether gradients flow back through each of these graph nodes in turn, and by no other way."""
    owners: dict[Any, int] = {}
    for part, end in enumerate(ends):
        stack = [end]
        while stack:
            node = stack.pop()
            if node is None or (part and node is ends[part - 1]) or owners.get(node) == part:
                continue
            is_tied = hasattr(node, "variable") and (owners.get(node), part) == (0, len(ends) - 1)
            if node in owners and not is_tied:
                return False
            owners[node] = part
            stack += [parent for parent, _ in node.next_functions]
    return True


class _Watch:
    def __init__(self, model: nn.Module) -> None:
        self.layers = set(_candidate_layers(model))
        self.calls: list[tuple[nn.Module, Any, Any]] = []  # of layers: the first argument, and the output
        self.input_bytes = 0
        self.layers_before: dict[nn.Module, set[int]] = collections.defaultdict(set)
        self.hooks = [module.register_forward_hook(self._after) for module in model.modules()]

    def _after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self.layers_before[module].add(len(self.calls))
        if module in self.layers:
            self.calls.append((module, args[0] if args else None, output))
            self.input_bytes = max(self.input_bytes, *(each.nbytes for each in _tensors((args[:1], output))), 0)

    def obstacle(self, loss: torch.Tensor) -> str | None:
        """Why no pipeline can be made."""
        inputs, outputs = [call[1] for call in self.calls], [_first(call[2]) for call in self.calls]
        if not self.calls or len({call[0] for call in self.calls}) < len(self.calls):
            return "the model has no list of layers that each run once"
        if not all(type(each) is torch.Tensor and each.is_floating_point() for each in inputs + outputs):
            return "its layers do not take and return a hidden state first"
        if any(after is not before for before, after in zip(outputs, inputs[1:], strict=False)):
            return "its layers do not feed each other in one chain"
        if len({(each.shape, each.dtype) for each in outputs}) > 1:
            return "its layers' outputs differ in shape"
        if not _is_chain([each.grad_fn for each in (inputs[0], *outputs, loss)]):
            return "its layers share weights, or more than the hidden state carries gradients between them"
        return None


def _bytes_of(parameters: Iterable[nn.Parameter]) -> list[int]:
    """Of them all, and of the trained ones."""
    distinct = set(parameters)
    return [sum(p.nbytes for p in distinct), sum(p.nbytes for p in distinct if p.requires_grad)]


def dissect(
    model: nn.Module, compute_loss: Callable[[], torch.Tensor], tensor_plan: Mapping[str, str] | None
) -> tuple[Fields, Fields]:
    """What applying a layout needs, and what only the search needs. The loss is of one row."""
    watch = _Watch(model)
    try:
        loss = compute_loss()
    finally:
        for hook in watch.hooks:
            hook.remove()
    paths = {module: path for path, module in model.named_modules()}
    counts = collections.Counter(call[0] for call in watch.calls)
    # A weight belongs to one unit of FSDP, so layers that share any stay with the rest of the model.
    users = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    layers = [m for m, count in counts.items() if count == 1 and all(users[p] == 1 for p in m.parameters())]
    inside = {module for layer in layers for module in layer.modules()}
    leaves = [m for m in paths if m not in inside and not list(m.children()) and list(m.parameters())]
    embeddings = [m for m in leaves if isinstance(m, nn.Embedding) and watch.layers_before[m] == {0}]
    last = [m for m in leaves if layers and watch.layers_before[m] == {len(watch.calls)}]
    embedded = {p for module in embeddings for p in module.parameters()}
    rest = {
        p for module in paths if module not in inside and module not in embeddings for p in module.parameters(False)
    }
    head: Any = structure.output_projection_of(model)
    head = head if head in last else None
    styles = read_tensor_plan(model, [paths[layer] for layer in layers], tensor_plan)
    obstacle = watch.obstacle(loss) or (None if len(layers) == len(counts) else "its layers share weights")
    hidden = None if obstacle else _first(watch.calls[0][2])
    output = watch.calls[0][2] if watch.calls else None
    anatomy = {
        "signature": structure.signature_of(model),
        "layers": [paths[layer] for layer in layers],
        "embeddings": [paths[module] for module in embeddings],
        "last": [paths[module] for module in last],
        "head": paths[head] if head else None,
        "tensor_plan": styles,
        "hidden": None if hidden is None else {"shape": list(hidden.shape), "dtype": str(hidden.dtype)[6:]},
        "layer_outputs": len(output) if type(output) is tuple else 0,
    }
    if hidden is not None and len(hidden) != 1:
        obstacle = "its hidden state does not have the rows of the batch first"
    weights = {
        path: _bytes_of(model.get_submodule(path).parameters()) for path in (*map(paths.__getitem__, layers), *styles)
    }
    facts = {
        "pipeline_obstacle": obstacle,
        "divisors": divisors_needed(model, styles),
        "hidden_bytes": watch.input_bytes,
        "weights": weights,
        "embedding": _bytes_of(embedded),
        "rest": _bytes_of(rest),
        "tied": _bytes_of(embedded & rest)[0],
        "head": None if head is None else [*_bytes_of(head.parameters()), *head.weight.shape],
        "trained_elements": sum(p.numel() for p in model.parameters() if p.requires_grad),
        "elements": sum(p.numel() for p in model.parameters()),
    }
    return anatomy, facts
