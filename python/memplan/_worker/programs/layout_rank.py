"""Trains one rank under a layout, with the same code that `Layout.apply` runs."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from memplan._formats.job import LayoutProgram
from memplan._formats.layouts import LayoutData
from memplan._native import _tracer
from memplan._sharding.sharded_model import ShardedModel
from memplan._sharding.tensor_parallel import local
from memplan._worker.device.traced_link import TracedLink
from memplan._worker.programs.config_training import build_optimizer, compile_layers
from memplan._worker.programs.unsplit import load
from memplan._worker.session import Session

# So many are cheap to trace, and each shifts the allocator's holes a little.
_FEW_MICRO_BATCHES = 8


def _skipped_buffers(program: LayoutProgram, skipped_micro_batches: int) -> list[torch.Tensor]:
    """A stage has a receive buffer for each micro-batch and neighbour. These are for those that are not traced."""
    layout, hidden = program.layout, program.anatomy.hidden
    if hidden is None:
        return []
    stage = torch.distributed.get_rank() * layout.pp // layout.gpus
    sides = 2 * layout.interleave - (stage == 0) - (stage + 1 == layout.pp)
    return [
        torch.empty(hidden.shape_on_a_rank(layout), dtype=getattr(torch, hidden.dtype), device="cuda")
        for _ in range(skipped_micro_batches * sides)
    ]


def busiest_traffic(imbalance: float, _counts: torch.Tensor, total: int, group: Any) -> tuple[list[int], list[int]]:
    """This rank's tokens go evenly to all, and `imbalance` times as many arrive."""

    def spread(count: int) -> list[int]:
        return [(count + rank) // group.size() for rank in range(group.size())]

    return spread(total), spread(math.ceil(total * imbalance))


def _micro_batches_to_trace(layout: LayoutData, stage: int) -> int:
    """A schedule repeats itself once every chunk has its gradients while the most micro-batches are in flight."""
    if layout.interleave == 1:
        return min(layout.micro_batches, max(_FEW_MICRO_BATCHES, layout.pp + (stage == 0)))
    passes = 2 * (layout.interleave - 1) * layout.pp + 2 * (layout.pp - 1 - stage) + 2
    return min(layout.micro_batches, layout.pp * math.ceil(passes / (layout.pp * layout.interleave)))


def _copy_shards(sharded: ShardedModel) -> None:
    """Also copies what bitsandbytes keeps whole on every rank: its scales, and its int8 weights."""
    layers: list[Any] = list(sharded.model.modules())
    # Converting an int8 weight would lose its class.
    int8 = {layer: layer.weight for layer in layers if hasattr(layer._parameters.get("weight"), "SCB")}
    for layer in int8:
        layer.weight = None
    sharded._convert(lambda tensor, device: torch.Tensor.to(tensor, device, copy=True))
    for layer, weight in int8.items():
        weight.data = weight.CB = weight.data.clone()
        weight.SCB, layer.weight = weight.SCB.clone(), weight
    for layer in layers:
        if getattr(layer, "quant_state", None) is not None:
            layer.quant_state = copy.deepcopy(layer.quant_state)


def _stepper(name: str, sharded: ShardedModel) -> Callable[[], object]:
    if not name.endswith("8bit"):
        return build_optimizer(name, sharded.parameter_groups()).step
    _tracer.assume("The 8-bit optimizer is given each rank's own shards, since it cannot take a DTensor.")
    with torch.no_grad():
        shards = {each: local(each).detach() for each in sharded.model.parameters() if each.requires_grad}
    optimizer = build_optimizer(name, list(shards.values()))

    @torch.no_grad()
    def step() -> None:
        # An update on the host takes no GPU memory.
        for parameter, shard in shards.items():
            shard.grad = local(parameter.grad) if parameter.grad is not None and shard.is_cuda else None
        optimizer.step()
        optimizer.zero_grad()

    return step


def run(session: Session, program: LayoutProgram) -> None:
    trainable, layout = load(session, program.model), program.layout
    assert session.job.rank
    micro_batches = _micro_batches_to_trace(layout, session.job.rank.number * layout.pp // layout.gpus)
    shortened = replace(layout, micro_batches=micro_batches, accumulation=min(layout.accumulation, 2))
    traffic = functools.partial(busiest_traffic, layout.imbalance)
    sharded = ShardedModel(shortened, program.anatomy, trainable.model, trainable.loss, "cuda", traffic, TracedLink)
    # A real rank never holds the whole model, so the trace starts again with copies of this rank's shards.
    session.restart()
    _copy_shards(sharded)
    if program.model.config and program.model.config.compiled:
        compile_layers(trainable.model, program.anatomy.layers)
    buffers = _skipped_buffers(program, layout.micro_batches - shortened.micro_batches)
    step = _stepper(program.model.optimizer, sharded)
    whole = trainable.batch(layout.rows)
    # The optimizer makes its state in the first step, so it takes a second one to show the peak.
    for _ in range(max(2, session.job.settings.steps or 0)):
        sharded.step(*(tensor[: sharded.rows] for tensor in whole))
        sharded.clip_grad_norm_(1)
        step()
    buffers.clear()
