"""Sequence parallelism: outside their split parts, the ranks of `tp` each have a piece of every row of the layers.

A rank's gradient of a gathered hidden state covers its own columns alone, so one reduce-scatter completes it. The
gradients of the layers' whole parameters are partial too, and are summed at the end of the step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from memplan._formats.layouts import Anatomy
from memplan._sharding.local_linears import split_columns, split_rows
from memplan._sharding.taping import as_repeatable_op
from memplan._torch.distributed import wait_for_results
from memplan._torch.patches import intercept_calls

_BY_TOKENS = Shard(1)


def _gather(mesh: DeviceMesh, gradient: Placement, hidden: Tensor) -> Tensor:
    return DTensor.from_local(hidden, mesh, [_BY_TOKENS]).full_tensor(grad_placements=[gradient])


def _gather_input(mesh: DeviceMesh, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    gather = functools.partial(as_repeatable_op, "gather", functools.partial(_gather, mesh, Partial()))
    if args:
        return (gather(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": gather(kwargs["hidden_states"])}


def _on_own_piece(mesh: DeviceMesh, call: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    piece = DTensor.from_local(hidden, mesh, [Replicate()]).redistribute(mesh, [_BY_TOKENS]).to_local()
    return call(piece, *args, **kwargs)


def _with_whole_result(mesh: DeviceMesh, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    output = call(*args, **kwargs)
    if torch.is_tensor(output):
        return _gather(mesh, Replicate(), output)
    return _gather(mesh, Replicate(), output[0]), *output[1:]


def split(model: nn.Module, anatomy: Anatomy, own_layers: list[str], planned: set[str], mesh: DeviceMesh) -> None:
    """`own_layers` are the paths of those that this rank runs. The linear layers in `planned` run under a plan."""
    inside = tuple(path + "." for path in own_layers)
    for path, style in anatomy.tensor_styles.items():
        if path.startswith(inside) and style == "colwise":
            # Torch's ColwiseParallel would all-reduce the input's gradient, once for each layer that reads the input.
            split_columns(model.get_submodule(path), mesh, sums_gradient=False)
        elif path in planned and style == "rowwise":
            split_rows(model.get_submodule(path), mesh, _BY_TOKENS)
        elif path.startswith(inside) and style == "rowwise":
            rowwise = RowwiseParallel(output_layouts=_BY_TOKENS)
            parallelize_module(model.get_submodule(path), mesh, rowwise, src_data_rank=None)
            wait_for_results(model.get_submodule(path))
    for path in anatomy.sequence_entries():
        if path.startswith(inside):
            hook = functools.partial(_gather_input, mesh)
            model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)
    # These two stay outside a compiled layer, so that every layer is compiled for the same shapes.
    for path, around in ((anatomy.layers[0], _on_own_piece), (anatomy.layers[-1], _with_whole_result)):
        if path in own_layers:
            intercept_calls(model.get_submodule(path), functools.partial(around, mesh))
