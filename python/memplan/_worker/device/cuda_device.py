"""Makes torch.cuda and torch.backends describe the virtual device."""

from __future__ import annotations

import sys
import types
import uuid
from typing import Any, Self

import torch
import torch.backends.cudnn.rnn

from memplan._base.patching import Function, replace, wrap
from memplan._formats.gpu_profile import GpuProfile
from memplan._native import _tracer

_CUDA = 1  # c10::DeviceType::CUDA
# The most shared memory that a block may ask for, by compute capability. Every other GPU has 99 KiB.
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
# The L2 cache. The compiler allocates as much when it times a kernel, so an unknown GPU is taken to have the largest.
_CACHE_MIB = {
    "a10": 6, "a100": 40, "a100pcie": 40, "a10g": 6, "a30": 24, "a40": 6, "a800": 40, "b200": 126, "b300": 126,
    "gb200": 126, "gh200": 60, "h100": 50, "h100nvl": 60, "h100pcie": 50, "h20": 60, "h200": 60, "h200nvl": 60,
    "h800": 50, "l20": 96, "l4": 48, "l40": 96, "l40s": 96, "rtx2080ti": 6, "rtx3060": 3, "rtx3070": 4, "rtx3080": 5,
    "rtx3080ti": 6, "rtx3090": 6, "rtx3090ti": 6, "rtx4060": 24, "rtx4060ti": 32, "rtx4070": 36, "rtx4070super": 48,
    "rtx4070ti": 48, "rtx4070tisuper": 48, "rtx4080": 64, "rtx4080super": 64, "rtx4090": 72, "rtx5000ada": 64,
    "rtx5060ti": 32, "rtx5070": 48, "rtx5070ti": 48, "rtx5080": 64, "rtx5090": 96, "rtx6000ada": 96, "rtx8000": 6,
    "rtxa4000": 4, "rtxa5000": 6, "rtxa6000": 6, "rtxpro6000": 128, "rtxpro6000server": 128, "t4": 4, "v100": 6,
    "v100pcie": 6,
}  # fmt: skip
_RNN_MODES = ("RNN_RELU", "RNN_TANH", "LSTM", "GRU")
# A profile has no such figures. The clocks, in kHz, and the bus's width, in bits, are an H100's.
_TYPICAL_PROPERTIES = {
    "clock_rate": 1_980_000, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120,
    "pci_bus_id": 0, "pci_device_id": 0, "pci_domain_id": 0, "xcc_count": 1,
}  # fmt: skip


class _Properties(types.SimpleNamespace):
    def __getattr__(self, name: str) -> int:
        if name not in _TYPICAL_PROPERTIES:
            raise AttributeError(f"the GPU's properties have no {name}")
        _tracer.assume_of("These properties of the GPU have typical values", name)
        return _TYPICAL_PROPERTIES[name]


_properties = _Properties()


def own_device() -> torch.device:
    return torch.device("cuda", _tracer.own_device())


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> Self:
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, own_device(), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    # torch.Stream's own methods take no subclass of torch.Event.
    def wait_event(self, event: torch.Event) -> None:
        event.wait(self)

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        event = event or Event()
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, *_: Any, **__: Any) -> Self:
        return super().__new__(cls, own_device(), enable_timing=enable_timing)

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream or torch.cuda.current_stream())

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Order on the device does not change what is allocated."""

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Not zero, since scripts divide by it."""
        return 1.0


def describe(gpu: GpuProfile) -> None:
    shared = _SHARED_KIB.get((gpu.major, gpu.minor), 99) << 10
    vars(_properties).update(
        name=gpu.device_name,
        major=gpu.major,
        minor=gpu.minor,
        total_memory=gpu.total_memory,
        multi_processor_count=gpu.multiprocessors,
        max_threads_per_multi_processor=gpu.threads_per_multiprocessor,
        max_threads_per_block=1024,
        warp_size=32,
        regs_per_multiprocessor=1 << 16,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared + 1024,
        L2_cache_size=_CACHE_MIB.get(gpu.name.partition("-")[0], max(_CACHE_MIB.values())) << 20,
        memory_gb_per_second=gpu.memory_gb_per_second,
        half_tflops=gpu.half_tflops,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=gpu.device_name,
        uuid=uuid.UUID(int=0),
    )


def _select_device(index: int) -> int:
    _tracer.check_device(min(index, 127))
    return _tracer.own_device() if index >= 0 else -1


def _current_stream(_: int) -> tuple[int, int, int]:
    return torch._C._accelerator_getStream(_tracer.own_device()).stream_id, _tracer.own_device(), _CUDA


def choose_device(index: int, count: int) -> None:
    _tracer.choose_device(index, count)
    replace(torch.cuda, default_generators=(torch.Generator("cuda"),) * count)


def _nothing(*_: Any, **__: Any) -> None:
    """For calls that have no effect on memory."""


def _patch_runtime() -> None:
    # The driver reads CUDA_VISIBLE_DEVICES once. Now, while it is empty, before the script can set it.
    torch.cuda.is_available()
    replace(
        torch._C,
        _cuda_getDevice=_tracer.own_device,
        _cuda_setDevice=_select_device,
        _cuda_exchangeDevice=_select_device,
        _cuda_maybeExchangeDevice=_select_device,
        _cuda_hasPrimaryContext=lambda _: True,
        _cuda_synchronize=_tracer.synchronize,
        _cuda_getCurrentStream=_current_stream,
        _cuda_getCurrentRawStream=lambda index: _current_stream(index)[0],
        _cuda_getDefaultStream=lambda _: (0, _tracer.own_device(), _CUDA),
        _cuda_setStream=lambda **identity: torch._C._accelerator_setStream(torch.Stream(**identity)),
        _cuda_clearCublasWorkspaces=_tracer.clear_blas_workspaces,
        # nn.DataParallel, over the one device.
        _scatter=lambda tensor, *_: [tensor.to("cuda")],
        _gather=lambda tensors, _, device: tensors[0].to("cpu" if device == -1 else "cuda", copy=True),
        _cuda_ipc_collect=_nothing,
        _cuda_sleep=_nothing,
        _cuda_set_sync_debug_mode=_nothing,
    )
    torch.cuda._queued_calls.clear()
    replace(
        torch.cuda,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        _exchange_device=_select_device,
        _maybe_exchange_device=lambda index: _select_device(index),  # Dynamo tells the two apart
        _get_device_properties=lambda _: _properties,
        is_available=lambda: True,
        device_count=lambda: _tracer.device_count(),  # Python cannot read a native function's signature
        get_arch_list=lambda: [f"sm_{_properties.major}{_properties.minor}"],
    )
    choose_device(0, 1)
    replace(torch.cuda.random, device_count=torch.cuda.device_count)
    for module in (torch.cuda, torch.cuda.streams):
        replace(module, Stream=Stream, Event=Event)
    replace(
        torch.cuda.nvtx,
        range_push=_nothing,
        range_pop=_nothing,
        mark=_nothing,
        range_start=_nothing,
        range_end=_nothing,
    )


def _patch_backends() -> None:
    cudnn = sys.modules["torch.backends.cudnn"]
    for module in (cudnn, cudnn.m):
        replace(module, _init=lambda: True, is_available=lambda: True, version=_tracer.cudnn_version)
    rnn = sys.modules["torch.backends.cudnn.rnn"]
    replace(rnn, get_cudnn_mode=_RNN_MODES.index)

    def usable(backend: int) -> Function:
        def check(call: Any, debug: bool = False) -> bool:
            tensors = [tensor._cdata for tensor in (call.query, call.key, call.value)]
            mask = None if call.attn_mask is None else call.attn_mask._cdata
            return _tracer.attention_is_usable(backend, tensors, mask, call.dropout, call.is_causal, call.enable_gqa)

        return check

    replace(
        torch._C,
        _is_flash_attention_available=lambda: True,
        _can_use_flash_attention=usable(1),
        _can_use_mem_efficient_attention=usable(2),
        _can_use_cudnn_attention=usable(3),
    )
    replace(torch.backends.cuda, is_built=lambda: True)


def _patch_storages() -> None:
    # In a CUDA build these two go to the real allocator, and a CPU build lacks them.
    base = torch._C.StorageBase

    def new(cls: type[torch.UntypedStorage], *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != "cuda":
            return base.__new__(cls, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()

    replace(torch.UntypedStorage, __new__=staticmethod(new))

    @wrap(torch.UntypedStorage, "resize_")
    def _(original: Function, storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "cuda":
            return original(storage, size)
        _tracer.resize_storage(storage._cdata, size)
        return storage


def install() -> None:
    _patch_runtime()
    _patch_backends()
    _patch_storages()
