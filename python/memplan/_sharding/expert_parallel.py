"""Expert parallelism: each rank of a group has some of a layer's experts, and tokens travel to theirs and back."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from memplan._sharding.taping import as_one_op
from memplan._sharding.tensor_parallel import local

# Given how many tokens go to each rank, returns that and how many come from each.
Traffic = Callable[[Tensor, int, dist.ProcessGroup], tuple[list[int], list[int]]]


def holds_experts(module: nn.Module) -> bool:
    """As transformers stores them: a stack of matrices for each linear layer, with one matrix for each expert."""
    count, parameters = getattr(module, "num_experts", None), list(module.parameters())
    is_stacked = all(each.shape[:1] == (count,) for each in parameters) and any(each.dim() == 3 for each in parameters)
    return is_stacked and len(parameters) == len(list(module.parameters(recurse=False)))


def real_traffic(counts: Tensor, _total: int, group: dist.ProcessGroup) -> tuple[list[int], list[int]]:
    arriving = torch.empty_like(counts)
    dist.all_to_all_single(arriving, counts, group=group)
    sent, received = torch.stack([counts, arriving]).tolist()
    return sent, received


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.way_back), None, None, None


_exchange: Callable[[Tensor, list[int], list[int], dist.ProcessGroup], Tensor] = _AllToAll.apply


@contextlib.contextmanager
def _own_experts_only(module: Any, count: int) -> Iterator[None]:
    """An entry in the module's __dict__ hides the parameter of that name, which FSDP goes on managing."""
    weights = {name: local(parameter) for name, parameter in module.named_parameters()}
    whole_count = module.num_experts
    vars(module).update(weights, num_experts=count)
    try:
        yield
    finally:
        module.num_experts = whole_count
        for name in weights:
            del vars(module)[name]


class _RoundTrip:
    """Takes a copy of each token to each of its experts, and their results back."""

    def __init__(self, group: dist.ProcessGroup, traffic: Traffic, chosen: Tensor, own_count: int) -> None:
        self._group, self._traffic, self._chosen, self._own_count = group, traffic, chosen, own_count

    def out(self, hidden: Tensor, weights: Tensor) -> list[Tensor]:
        """The arguments of this rank's experts."""
        group, own_count = self._group, self._own_count
        experts, self._order = self._chosen.flatten().sort(stable=True)
        counts = experts.new_zeros(group.size()).scatter_add_(0, experts // own_count, torch.ones_like(experts))
        self._sent, self._received = self._traffic(counts, len(self._order), group)
        leaving = (
            hidden[self._order // self._chosen.shape[1]],
            (experts % own_count)[:, None],
            weights.reshape(-1, 1)[self._order],
        )
        arrived = [_exchange(rows, self._sent, self._received, group) for rows in leaving]
        # Experts that get no token still have to run, or their rank would skip the collectives of the backward pass.
        if not sum(self._received):
            return [torch.cat([rows, rows.new_zeros(1, rows.shape[1])]) for rows in arrived]
        return arrived

    def back(self, results: Tensor) -> Tensor:
        order = self._order
        results = _exchange(results if sum(self._received) else results[:0], self._received, self._sent, self._group)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        return results[places].view(*self._chosen.shape, -1).sum(1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _dispatch(
    module: Any,
    forward: Callable[..., Tensor],
    group: dist.ProcessGroup,
    traffic: Traffic,
    /,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    own_count = module.num_experts // group.size()
    trip = _RoundTrip(group, traffic, top_k_index, own_count)
    arrived = as_one_op("dispatch", functools.partial(trip.out, hidden_states, top_k_weights))
    with _own_experts_only(module, own_count):
        results = [forward(*arrived)]
    del arrived
    return as_one_op("combine", lambda: [trip.back(results.pop()).to(hidden_states.dtype)])[0]


def split(module: nn.Module, mesh: DeviceMesh, traffic: Traffic) -> None:
    for name, parameter in list(module.named_parameters()):
        shards = distribute_tensor(parameter.detach(), mesh, [Shard(0)], src_data_rank=None)
        setattr(module, name, nn.Parameter(shards, parameter.requires_grad))
    module.forward = functools.partial(_dispatch, module, module.forward, mesh.get_group(), traffic)
