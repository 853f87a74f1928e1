"""Finds a model's layers, and what stands before and after them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from memplan._executor import structure
from memplan._parallel.chain import Chain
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


def _bytes_of(parameters: Iterable[nn.Parameter]) -> list[int]:
    """Of them all, and of the trained ones."""
    distinct = set(parameters)
    return [sum(p.nbytes for p in distinct), sum(p.nbytes for p in distinct if p.requires_grad)]


def dissect(
    model: nn.Module, compute_loss: Callable[[], torch.Tensor], tensor_plan: Mapping[str, str] | None
) -> tuple[Fields, Fields]:
    """What applying a layout needs, and what only the search needs. The loss is of one row."""
    chain = Chain(model, _candidate_layers(model), compute_loss)
    paths = {module: path for path, module in model.named_modules()}
    counts, end = collections.Counter(chain.calls), len(chain.calls) + 1
    # A weight belongs to one unit of FSDP, so layers that share any stay with the rest of the model.
    users = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    layers = [m for m, count in counts.items() if count == 1 and all(users[p] == 1 for p in m.parameters())]
    inside = {module for layer in layers for module in layer.modules()}
    leaves = [m for m in paths if m not in inside and not list(m.children()) and list(m.parameters())]
    last = [m for m in leaves if layers and chain.layers_before[m] == {end - 1}]
    final = {m.weight for m in last if hasattr(m, "weight")}
    # An embedding whose weight is also used bare later on has to stay with the rest.
    embeddings = [
        m
        for m in leaves
        if isinstance(m, nn.Embedding)
        and chain.layers_before[m] == {0}
        and (chain.parts_of[m.weight] <= {0} or m.weight in final)
    ]
    embedded = {p for module in embeddings for p in module.parameters()}
    rest = {
        p for module in paths if module not in inside and module not in embeddings for p in module.parameters(False)
    }
    head: Any = structure.output_projection_of(model)
    head = head if head in last else None
    styles = read_tensor_plan(model, [paths[layer] for layer in layers], tensor_plan)
    parts = {name: chain.parts_of[p] for name, p in model.named_parameters(remove_duplicate=False) if p in rest}
    has_homes = all(chain.parts_of[p] in (set(), {0}, {end}) for p in rest - embedded) and len(layers) == len(counts)
    obstacle = chain.obstacle or (
        None if has_homes else "it shares weights, other than an embedding with the output layer"
    )
    anatomy = {
        "signature": structure.signature_of(model),
        "layers": [paths[layer] for layer in layers],
        "embeddings": [paths[module] for module in embeddings],
        "last": [paths[module] for module in last],
        "head": paths[head] if head else None,
        "tensor_plan": styles,
        "early": [name for name, found in parts.items() if found == {0}],
        "late": [name for name, found in parts.items() if found == {end}],
        "hidden": chain.hidden,
        "layer_outputs": chain.tuple_length,
    }
    weights = {
        path: _bytes_of(model.get_submodule(path).parameters()) for path in (*map(paths.__getitem__, layers), *styles)
    }
    facts = {
        "pipeline_obstacle": obstacle,
        "divisors": divisors_needed(model, styles),
        "hidden_bytes": chain.hidden_bytes,
        "weights": weights,
        "embedding": _bytes_of(embedded),
        "rest": _bytes_of(rest),
        "tied": _bytes_of(embedded & rest)[0],
        "head": None if head is None else [*_bytes_of(head.parameters()), *head.weight.shape],
        "trained_elements": sum(p.numel() for p in model.parameters() if p.requires_grad),
    }
    return anatomy, facts
