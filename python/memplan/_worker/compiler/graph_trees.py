"""mode="reduce-overhead": Inductor's own graph trees run, over stand-ins for what they ask of the allocator."""

from __future__ import annotations

from typing import Any

import torch

from memplan._base.patching import Function, replace
from memplan._native import _tracer
from memplan._worker.device import cuda_graphs
from memplan._worker.device.identities import off_device
from memplan._worker.device.tensors import forget


def _storage_at(address: int, _: torch.device, size: int) -> torch.UntypedStorage:
    with off_device():
        storage = torch.empty(size, dtype=torch.uint8, device="cuda").untyped_storage()
    _tracer.point_at(storage._cdata, address)
    return storage


def _tensor_on(facts: dict[str, Any], storage: torch.UntypedStorage) -> torch.Tensor:
    with off_device():
        tensor = torch.empty(0, dtype=facts["dtype"], device="cuda")
        forget(tensor.set_(storage, facts["storage_offset"], facts["size"], facts["stride"]))
    return tensor


def _restore(_: int, pool: cuda_graphs.PoolId, _stale: list[int], live: list[int]) -> None:
    """Before a new branch is recorded, the live results of the replayed graphs count as allocated again."""
    _tracer.assume("Where CUDA graphs branch, the results of earlier replays are taken to lie where new blocks would.")
    with cuda_graphs.as_in_capture(pool):
        for storage in live:
            _tracer.claim_block(storage)


def _stand_in(_: Any) -> None:
    replace(
        torch._C,
        _construct_storage_from_data_pointer=_storage_at,
        _construct_CUDA_Tensor_From_Storage_And_Metadata=_tensor_on,
        _free_And_Remove_DeleterFn=_tracer.release_block,
        _cuda_getCheckpointState=lambda _, pool: pool,
        _cuda_setCheckpointPoolState=_restore,
        _cuda_cudaCachingAllocator_raw_delete=lambda _: None,
        _cuda_checkPoolLiveAllocations=lambda *_: True,
        _has_Standard_Deleter=lambda _: True,
        _cuda_isHistoryEnabled=lambda: True,
    )


HOOKS: dict[str, Function] = {"torch._inductor.cudagraph_trees": _stand_in}
