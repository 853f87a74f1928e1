"""CUDA graphs. A capture allocates in a private pool, which keeps its memory. A replay allocates nothing."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from memplan._base.patching import replace
from memplan._native import _tracer
from memplan._worker.device.cuda_memory import new_pool
from memplan._worker.device.kernels import record_kernel
from memplan._worker.device.training import Training

PoolId = tuple[int, int]

_users: collections.Counter[PoolId] = collections.Counter()
_streams: dict[PoolId, Any] = {}
_capturing: list[PoolId] = []
_thread = threading.local()
# While a generator has graphs, it keeps its seed and its offset on the GPU.
_graphs = 0
_random_state: list[torch.Tensor] = []


def _release(pool: PoolId) -> None:
    _users[pool] -= 1
    if not _users[pool]:
        _tracer.release_pool(pool[1])


def _enter_pool(_: int, pool: PoolId) -> None:
    _users[pool] += 1
    vars(_thread).setdefault("outer", []).append(_tracer.exchange_pool(pool[1], False, False))


def _leave_pool(_: int, __: PoolId) -> None:
    _tracer.exchange_pool(*_thread.outer.pop())


@contextlib.contextmanager
def as_in_capture(pool: PoolId) -> Iterator[None]:
    """Allocates in that pool, on the stream of its last capture."""
    with torch.cuda.stream(_streams[pool]):
        _enter_pool(0, pool)
        try:
            yield
        finally:
            _leave_pool(0, pool)
            _release(pool)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False, num_rng_states: int = 8) -> None:
        self._pool: PoolId | None = None
        self._steps = 0

    def capture_begin(self, pool: PoolId | None = None, capture_error_mode: str = "global", **_: Any) -> None:
        global _graphs
        if self._pool or not torch.cuda.current_stream().stream_id:
            raise RuntimeError("a CUDA graph is captured once, and not on the default stream")
        if not _graphs:
            _random_state[:] = [torch.empty(1, dtype=torch.int64, device="cuda") for _ in range(2)]
        _graphs += 1
        self._pool, self._steps = pool or new_pool(), -Training.current.steps
        _users[self._pool] += 1
        _streams[self._pool] = torch.cuda.current_stream()
        _capturing.append(self._pool)
        _tracer.capture_into(self._pool[1])

    def capture_end(self) -> None:
        self._steps += Training.current.steps
        _capturing.pop()
        _tracer.capture_into(0)

    def replay(self) -> None:
        if not self._pool:
            raise RuntimeError("this CUDA graph has not been captured")
        # A step that was captured runs no Python when it is replayed, so it is counted here.
        Training.current.repeat_steps(self._steps, lambda: record_kernel("cudaGraphLaunch", is_exact=True))

    def pool(self) -> PoolId | None:
        return self._pool

    def reset(self) -> None:
        global _graphs
        if self._pool:
            _release(self._pool)
            self._pool, _graphs = None, _graphs - 1
            if not _graphs:
                _random_state.clear()

    __del__ = reset

    def _nothing(self, *_: Any) -> None:
        """For calls that have no effect on memory."""

    instantiate = enable_debug_mode = debug_dump = register_generator_state = _nothing


def install() -> None:
    def is_capturing() -> bool:
        return bool(_capturing and torch.cuda.current_stream().stream_id)

    for module in (torch.cuda, torch.cuda.graphs):
        replace(module, CUDAGraph=CUDAGraph, is_current_stream_capturing=is_capturing)
    replace(torch.cuda.graphs, _graph_pool_handle=new_pool)
    replace(
        torch._C,
        _cuda_isCurrentStreamCapturing=is_capturing,
        _cuda_beginAllocateCurrentThreadToPool=_enter_pool,
        _cuda_endAllocateToPool=_leave_pool,
        _cuda_releasePool=lambda _, pool: _release(pool),
    )
