"""Finds a model's layers, and what stands before and after them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from memplan._executor import structure
from memplan._formats.layouts import Anatomy, HeadFacts, ModelFacts, Weights
from memplan._sharding.tensor_parallel import divisors_needed, read_styles
from memplan._worker.programs.chain import Chain


def _candidate_layers(model: nn.Module) -> list[nn.Module]:
    starts = list(structure.section_starts(model))
    listed = {id(child) for m in model.modules() if isinstance(m, nn.ModuleList | nn.Sequential) for child in m}
    composite = [each for each in starts if structure.is_composite(each)]
    if inside := [each for each in composite if id(each) in listed]:
        return inside
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and any(map(structure.is_composite, m))]
    return list(lists[0]) if lists else composite


def _weights(parameters: Iterable[nn.Parameter]) -> Weights:
    distinct = set(parameters)
    return Weights(total=sum(p.nbytes for p in distinct), trained=sum(p.nbytes for p in distinct if p.requires_grad))


def dissect(
    model: nn.Module, compute_loss: Callable[[], torch.Tensor], given_styles: Mapping[str, str] | None
) -> tuple[Anatomy, ModelFacts]:
    """Runs `compute_loss`, which takes one row, and returns what it shows of the model."""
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
    styles = read_styles(model, [paths[layer] for layer in layers], given_styles)
    parts = {name: chain.parts_of[p] for name, p in model.named_parameters(remove_duplicate=False) if p in rest}
    has_homes = all(chain.parts_of[p] in (set(), {0}, {end}) for p in rest - embedded) and len(layers) == len(counts)
    obstacle = chain.obstacle or (
        None if has_homes else "it shares weights, other than an embedding with the output layer"
    )
    anatomy = Anatomy(
        signature=structure.signature_of(model),
        layers=[paths[layer] for layer in layers],
        embeddings=[paths[module] for module in embeddings],
        last=[paths[module] for module in last],
        head=paths[head] if head else None,
        tensor_styles=styles,
        early=[name for name, found in parts.items() if found == {0}],
        late=[name for name, found in parts.items() if found == {end}],
        hidden=chain.hidden,
        layer_outputs=chain.tuple_length,
    )
    head_facts = None
    if head is not None:
        head_facts = HeadFacts(
            weights=_weights(head.parameters()), outputs=len(head.weight), inputs=head.weight.shape[1]
        )
    trained = [p for p in model.parameters() if p.requires_grad]
    facts = ModelFacts(
        pipeline_obstacle=obstacle,
        divisors=divisors_needed(model, styles),
        hidden_bytes=chain.hidden_bytes,
        weights={path: _weights(model.get_submodule(path).parameters()) for path in (*anatomy.layers, *styles)},
        embedding=_weights(embedded),
        rest=_weights(rest),
        tied=_weights(embedded & rest).total,
        head=head_facts,
        trained_elements=sum(p.numel() for p in trained),
        has_integer_weights=any(not each.is_floating_point() for each in model.parameters()),
        trained_bytes=sum(p.nbytes for p in trained),
    )
    return anatomy, facts
