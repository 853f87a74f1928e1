"""Split linear layers that multiply plain tensors. A tape cannot drop a DTensor, which is what torch's own save."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from memplan._executor.activations import untaped
from memplan._sharding.taping import as_repeatable_op
from memplan._sharding.tensor_parallel import local


def _distribute(linear: Any, mesh: DeviceMesh, **placements: Placement) -> None:
    for name, parameter in list(linear.named_parameters()):
        shards = distribute_tensor(parameter.detach(), mesh, [placements[name]], src_data_rank=None)
        setattr(linear, name, nn.Parameter(shards, parameter.requires_grad))


def _own_columns(linear: nn.Linear, hidden: Tensor) -> Tensor:
    return F.linear(hidden, local(linear.weight), None if linear.bias is None else local(linear.bias))


def _summing_gradient(linear: nn.Linear, mesh: DeviceMesh, hidden: Tensor) -> Tensor:
    with untaped():
        hidden = DTensor.from_local(hidden, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    return _own_columns(linear, hidden)


def split_columns(linear: Any, mesh: DeviceMesh, sums_gradient: bool) -> None:
    """Without `sums_gradient`, the input's gradient covers the rank's own columns alone."""
    _distribute(linear, mesh, weight=Shard(0), bias=Shard(0))
    linear.forward = (
        functools.partial(_summing_gradient, linear, mesh) if sums_gradient else functools.partial(_own_columns, linear)
    )


def _reduce(mesh: DeviceMesh, placement: Placement, partial: Tensor) -> Tensor:
    return DTensor.from_local(partial, mesh, [Partial()]).redistribute(mesh, [placement]).to_local()


def _own_rows(linear: nn.Linear, mesh: DeviceMesh, placement: Placement, hidden: Tensor) -> Tensor:
    bias = None
    if linear.bias is not None:
        # Each rank adds its share of the bias, and gets the whole of its gradient.
        with untaped():
            whole = local(linear.bias)
            bias = whole.detach() / mesh.size() + (whole - whole.detach())
    partial = F.linear(hidden, local(linear.weight), bias)
    return as_repeatable_op("reduce", functools.partial(_reduce, mesh, placement), partial)


def split_rows(linear: Any, mesh: DeviceMesh, placement: Placement) -> None:
    """`placement` is that of the result."""
    _distribute(linear, mesh, weight=Shard(1), bias=Replicate())
    linear.forward = functools.partial(_own_rows, linear, mesh, placement)
