"""DeepSpeed: its real engine runs. The ops that it would compile on first use are replaced, so nothing is compiled."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch

from memplan._base.patching import Function, after_import, wrap
from memplan._native import _tracer
from memplan._worker.device.kernels import record_kernel
from memplan._worker.device.tensors import label
from memplan._worker.device.training import as_one_update

TESTED = "0.20"

_engines: list[str] = []


def _update(name: str, _chunk: int, _overflow: torch.Tensor, lists: list[list[torch.Tensor]], *_: Any) -> None:
    gradients, *updated = lists
    record_kernel(name, reads=gradients, writes=[tensor for each in updated for tensor in each], is_exact=True)


class _OnHost:
    """An optimizer's kernels for the CPU. They work in place, and a trace has no values for them to compute."""

    def adam_copy_supported(self) -> bool:
        _tracer.assume("The host is taken to lack AVX-512, with which DeepSpeed's CPU Adam needs less GPU memory.")
        return False

    def adam_grad_scale_supported(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Function:
        if name.startswith(("create_", "destroy_")) or name.removesuffix("_scaled").endswith("_update"):
            return lambda *_: None
        return _tracer.refuse(f"DeepSpeed's {name} is not modelled: use plain offload_optimizer")


def _load(_: Function, builder: Any, *args: Any, **kwargs: Any) -> Any:
    if builder.name in ("cpu_adam", "cpu_lion", "cpu_adagrad"):
        return _OnHost()
    if builder.name in ("fused_adam", "fused_lion"):
        function = builder.name.replace("fused", "multi_tensor")
        return types.SimpleNamespace(**{function: functools.partial(_update, f"deepspeed::{function}")})
    remedy = "offload to the cpu in place of nvme" if builder.name in ("async_io", "gds") else "turn that feature off"
    return _tracer.refuse(f"DeepSpeed's compiled op {builder.name} is not modelled: {remedy}")


def _with_state_on_host(work: Function, *args: Any, **kwargs: Any) -> Any:
    """Offloaded state would otherwise take as much of this machine's memory as of the real one's."""
    _tracer.hold_state_on_host(True)
    try:
        return work(*args, **kwargs)
    finally:
        _tracer.hold_state_on_host(False)


def _watch_engine(module: Any) -> None:
    for name in ("__init__", "backward", "step"):
        wrap(module.DeepSpeedEngine, name)(_with_state_on_host)
    wrap(module.DeepSpeedEngine, "step")(as_one_update)

    @wrap(module.DeepSpeedEngine, "__init__")
    def _(initialize: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        _engines.append(type(engine).__name__)
        initialize(engine, *args, **kwargs)
        # ZeRO keeps the weights, their fp32 copies and the gradients in flat buffers of its own.
        for category, names in (
            ("parameters", ("bit16_groups_flat", "fp16_partitioned_groups_flat")),
            ("optimizer_state", ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat")),
            ("gradients", ("grad_partitions_flat_buffer",)),
        ):
            for name in names:
                held = getattr(engine.optimizer, name, None)
                tensors = held if isinstance(held, list) else [held]
                label(category, [(each, f"DeepSpeed's {name}") for each in tensors if isinstance(each, torch.Tensor)])


def _broadcast_floats_as_floats(utilities: Any) -> None:
    """DeepSpeed broadcasts weights as bytes, and a trace really carries integers from rank to rank."""
    if hasattr(utilities, "view_as_uint8"):
        wrap(utilities, "view_as_uint8")(lambda view, tensor: tensor if tensor.is_floating_point() else view(tensor))


def replace_kernels() -> None:
    after_import("deepspeed.runtime.utils", _broadcast_floats_as_floats)
    after_import("deepspeed.ops.op_builder.builder", lambda module: wrap(module.OpBuilder, "load")(_load))
    after_import("deepspeed.runtime.engine", _watch_engine)
    after_import(
        "deepspeed.runtime.zero.partition_parameters",
        lambda module: wrap(module.Init, "_partition_param")(_with_state_on_host),
    )


def is_used() -> bool:
    """Accelerate imports it whenever it is installed."""
    return bool(_engines)
