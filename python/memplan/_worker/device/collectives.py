"""Serves c10d's ops with no network. Every other rank is taken to hold what this one does."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from memplan._native import _tracer
from memplan._worker.device.tensors import forget, is_known
from memplan._worker.peers import Peers

Tensors = list[torch.Tensor]
_SUM = 0  # c10d::ReduceOp::SUM
_library = torch.library.Library("c10d", "IMPL")


def _done(tensors: Iterable[torch.Tensor] = ()) -> Any:
    """A finished Work, which keeps these alive as NCCL's does."""
    future: torch.futures.Future[Tensors] = torch.futures.Future()
    future.set_result(list(tensors))
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def _fill(target: torch.Tensor, source: torch.Tensor) -> None:
    """With as many copies of `source` as it has room for."""
    copies, rest = divmod(target.numel(), max(1, source.numel()))
    if not is_known(source) or rest or not copies:
        forget(target)
    else:
        target.data.copy_(source.detach().cpu().flatten().repeat(copies).view(target.shape))


class Collectives:
    def __init__(self, peers: Peers, is_nccl: Callable[[dist.ProcessGroup], bool]) -> None:
        self._peers, self._is_nccl = peers, is_nccl
        self.communicators: set[str] = set()
        self.largest_group = 0

    def install(self) -> None:
        kernels: dict[str, Callable[..., Any]] = {
            "allreduce_": lambda tensors, *rest: (tensors, self._reduce(tensors, *rest)),
            "allreduce_coalesced_": self._reduce,
            "reduce_": self._reduce,
            "broadcast_": self._broadcast,
            "allgather_": lambda lists, *rest: (lists, self._gather_lists(lists, *rest)),
            "allgather_coalesced_": lambda lists, *rest: self._gather_lists(
                list(map(list, zip(*lists, strict=True))), *rest
            ),
            "_allgather_base_": lambda out, own, *rest: (out, self._gather([out], [own], *rest)),
            "allgather_into_tensor_coalesced_": self._gather,
            "gather_": lambda lists, own, *rest: self._gather(
                lists[0] if lists else [], own * sum(map(len, lists)), *rest
            ),
            "scatter_": self._scatter,
            "reduce_scatter_": lambda outs, *rest: (outs, self._reduce_scatter_lists(outs, *rest)),
            "_reduce_scatter_base_": lambda out, own, *rest: (out, self._reduce_scatter([out], [own], *rest)),
            "reduce_scatter_tensor_coalesced_": self._reduce_scatter,
            "alltoall_": lambda outs, *rest: (outs, self._gather(outs, *rest)),
            "alltoall_base_": lambda out, own, *rest: self._gather([out], [own], *rest),
            "send": self._send,
            "recv_": self._receive,
            "recv_any_source_": lambda tensors, group, *_: self._gather(tensors, [torch.empty(0)], group),
            "barrier": lambda tensor, group, *_: self._gather([tensor], [tensor], group),
            "monitored_barrier_": lambda *_: None,
        }
        with warnings.catch_warnings(action="ignore"):
            for name, kernel in kernels.items():
                for key in ("CPU", "CUDA"):
                    _library.impl(name, kernel, key)

    def _open(self, boxed: Any, tensors: Tensors) -> dist.ProcessGroup:
        group: dist.ProcessGroup = dist.ProcessGroup.unbox(boxed)
        if group.size() > 1 and any(tensor.is_cuda for tensor in tensors) and self._is_nccl(group):
            self.communicators.add(group.group_name)
        return group

    def _reduce(self, tensors: Tensors, boxed: Any, operation: Any, *_: Any) -> Any:
        group = self._open(boxed, tensors)
        for tensor in tensors:
            if operation.op() == _SUM and tensor.dtype != torch.bool and is_known(tensor):
                tensor.data.mul_(group.size())
        return _done(tensors)

    def _gather(self, outputs: Tensors, inputs: Tensors, boxed: Any, *_: Any) -> Any:
        self._open(boxed, outputs)
        for output, own in zip(outputs, inputs, strict=True):
            _fill(output, own)
        return _done([*outputs, *inputs])

    def _staging(self, lists: list[Tensors], boxed: Any) -> Tensors:
        """NCCL passes a list of equal tensors through one flat buffer."""
        if not self._is_nccl(dist.ProcessGroup.unbox(boxed)):
            return []
        equal = [each for each in lists if each[0].is_cuda and len({tensor.shape for tensor in each}) == 1]
        return [each[0].new_empty(len(each), *each[0].shape) for each in equal]

    def _gather_lists(self, lists: list[Tensors], inputs: Tensors, boxed: Any, *_: Any) -> Any:
        staging = self._staging(lists, boxed)
        for outputs, own in zip(lists, inputs, strict=True):
            self._gather(outputs, [own] * len(outputs), boxed)
        return _done([*(tensor for outputs in lists for tensor in outputs), *inputs, *staging])

    def _reduce_scatter(self, outputs: Tensors, inputs: Tensors, boxed: Any, operation: Any, *_: Any) -> Any:
        group = self._open(boxed, outputs)
        for output, whole in zip(outputs, inputs, strict=True):
            _fill(output, whole.cpu().reshape(group.size(), -1)[group.rank()] if is_known(whole) else whole)
        self._reduce(outputs, boxed, operation)
        return _done([*outputs, *inputs])

    def _reduce_scatter_lists(self, outputs: Tensors, lists: list[Tensors], boxed: Any, operation: Any, *_: Any) -> Any:
        staging, rank = self._staging(lists, boxed), self._open(boxed, outputs).rank()
        self._gather(outputs, [parts[rank] for parts in lists], boxed)
        self._reduce(outputs, boxed, operation)
        return _done([*outputs, *staging])

    def _pass(self, tensors: Tensors, group: dist.ProcessGroup, source: int, target: int | None) -> None:
        """Integers are sizes, tokens and pickles, which the receiver acts on: those really travel."""
        sender = dist.get_global_rank(group, source)
        route = f"{group.group_name} {source} {target}"
        for tensor in tensors:
            if tensor.is_floating_point() or tensor.is_complex() or not tensor.numel():
                continue
            if source == group.rank():
                self._peers.post(route, tensor.cpu().contiguous().numpy().tobytes() if is_known(tensor) else b"")
            elif len(data := self._peers.collect(route, sender)) == tensor.nbytes:
                tensor.data.copy_(torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape))
            else:
                _tracer.assume(f"Some integers from rank {sender} were not known, so the receiver kept its own.")

    def _broadcast(self, tensors: Tensors, boxed: Any, root: int, *_: Any) -> Any:
        self._pass(tensors, self._open(boxed, tensors), root, None)
        return tensors, _done(tensors)

    def _scatter(self, outputs: Tensors, lists: list[Tensors], boxed: Any, root: int, *_: Any) -> Any:
        group = self._open(boxed, outputs)
        if root == group.rank():
            for target, part in enumerate(lists[0]):
                self._pass([part], group, root, target)
            _fill(outputs[0], lists[0][root])
        else:
            forget(outputs[0])
            self._pass(outputs, group, root, group.rank())
        return outputs, _done(outputs)

    def _send(self, tensors: Tensors, boxed: Any, target: int, *_: Any) -> Any:
        group = self._open(boxed, tensors)
        self._peers.meet(dist.get_global_rank(group, target))
        self._pass(tensors, group, group.rank(), target)
        return _done()

    def _receive(self, tensors: Tensors, boxed: Any, source: int, *_: Any) -> Any:
        group = self._open(boxed, tensors)
        self._peers.meet(dist.get_global_rank(group, source))
        forget(tensors[0])
        self._pass(tensors, group, source, group.rank())
        return _done()
