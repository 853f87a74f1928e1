"""memplan.parallel"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from memplan._build_check import check_torch
from memplan._model_config import check_optimizer, parse_count, parse_dtype
from memplan._parallel.layout import Layouts
from memplan._parallel.request import Request
from memplan._parallel.search import Search
from memplan._parallel.stage import Task, token_loss
from memplan._settings import Settings
from memplan._trace_script import Traced
from memplan._transfer import pack
from memplan._warm_worker import trace_warm
from memplan._world import NODE_SIZE, World
from memplan.errors import BadInput, DoesNotFit


def parallel(
    model: torch.nn.Module,
    *,
    gpus: int,
    batch: int,
    seq: int | str | None = None,
    example: Sequence[torch.Tensor] | None = None,
    loss: Callable[..., torch.Tensor] | None = None,
    tensor_plan: Mapping[str, str] | None = None,
    optimizer: str = "adamw",
    mixed_precision: str | None = None,
    dp: int | None = None,
    shard: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    gpu: str | None = None,
    budget: str | int | None = None,
    allocator: str | None = None,
    node_size: int = NODE_SIZE,
    node_link: str | int | None = None,
    network_link: str | int | None = None,
    nccl_memory: str | int | None = None,
) -> Layouts:
    """Ranks the ways to train `model` on `gpus` GPUs, with no GPU. Raises DoesNotFit if there is none.

    A row is `seq` tokens and their labels, or else the first row of each tensor in `example`. `loss(model, *tensors)`
    gives a micro-batch's mean loss. `tensor_plan` maps patterns of module names to "colwise" or "rowwise"; a
    transformers model has its own. The other arguments are those of `memplan parallel`.
    """
    if not isinstance(model, torch.nn.Module):
        raise BadInput(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if (seq is None) == (example is None):
        raise BadInput("give either seq, for a model of tokens, or an example batch")
    check_optimizer(optimizer)
    check_torch()
    settings = Settings.parse(gpu, budget, allocator, 2, "balanced")
    world = World.parse(gpus, node_size, nccl_memory, settings.gpu.total_memory)
    degrees = {"dp": dp, "shard": shard, "tp": tp, "pp": pp}
    mixed = mixed_precision and parse_dtype(mixed_precision)
    request = Request.parse(settings, world, batch, degrees, (node_link, network_link), mixed)
    row = (
        [tensor[:1].clone() for tensor in example]
        if example
        else [torch.ones(1, parse_count(seq or 0, "seq"), dtype=torch.long)] * 2
    )
    payload, own = pack(model, None, Task(loss or token_loss, tuple(row)))

    def run(modules: list[str], **details: Any) -> Traced:
        details |= {"optimizer": optimizer, "tensor_plan": tensor_plan and dict(tensor_plan), "quiet": True}
        return trace_warm(settings, payload, modules=own + modules, path=list(map(str, sys.path)), **details)

    layouts = Search(run, request, lambda _: None).run()
    if not layouts:
        raise DoesNotFit(repr(layouts))
    return layouts
