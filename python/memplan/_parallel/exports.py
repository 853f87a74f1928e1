"""A layout as the settings of other frameworks."""

from __future__ import annotations

from pathlib import Path

from msgspec.structs import replace

from memplan._base.errors import Unsupported
from memplan._base.files import write_json
from memplan._formats.codec import JsonObject
from memplan._formats.layouts import LayoutData, LayoutsData

_SHORT = {"bfloat16": "bf16", "float16": "fp16"}


def _require(holds: bool, framework: str, what: str) -> None:
    if not holds:
        raise Unsupported(f"{framework}'s settings cannot express {what}")


def _recomputes(layout: LayoutData, framework: str) -> bool:
    """Whether every layer is recomputed. Raises for a layout that the framework cannot express."""
    stage = layout.stages[0]
    _require(layout.pp == 1, framework, "a pipeline: ask for pp 1")
    is_plain = (
        layout.output != "chunked" and not stage.offloaded + stage.lightened and stage.recomputed in (0, stage.layers)
    )
    _require(is_plain, framework, "this layout's chunking, offload or partial recomputation: ask for a portable one")
    return bool(stage.recomputed)


def accelerate_settings(layout: LayoutData, node_size: int) -> JsonObject:
    gpus, recomputes = layout.gpus, _recomputes(layout, "Accelerate")
    degrees = {"dp_replicate_size": layout.dp, "dp_shard_size": layout.shard, "tp_size": layout.tp}
    _require(layout.shard > 1 or layout.dp == 1 or layout.tp == 1, "Accelerate", "tp over unsharded replicas")
    return {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "FSDP",
        "num_processes": gpus,
        "num_machines": -(-gpus // node_size),
        "mixed_precision": _SHORT.get(layout.mixed_precision or "", "no"),
        "use_cpu": False,
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": True,
            "fsdp_activation_checkpointing": recomputes,
            "fsdp_offload_params": layout.offload_state,
            "fsdp_cpu_ram_efficient_loading": layout.tp == 1,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        },
        "parallelism_config": {f"parallelism_config_{name}": value for name, value in degrees.items()},
    }


def deepspeed_settings(layout: LayoutData, dtype: str) -> JsonObject:
    _recomputes(layout, "DeepSpeed")
    _require(layout.tp == 1, "DeepSpeed", "this tensor parallelism: ask for tp 1")
    zero: JsonObject = {"stage": 3 if layout.shard > 1 or layout.offload_state else 0}
    if layout.dp > 1 and zero["stage"]:
        zero["mics_shard_size"] = layout.shard
    if layout.offload_state:
        zero |= {f"offload_{what}": {"device": "cpu", "pin_memory": True} for what in ("optimizer", "param")}
    half = _SHORT.get(layout.mixed_precision or dtype)
    return {
        "train_batch_size": layout.data_parallel * layout.micro_batch * layout.accumulation,
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": layout.accumulation,
        "zero_optimization": zero,
    } | ({half: {"enabled": True}} if half else {})


def _caveat(layout: LayoutData) -> str:
    checkpointing = " and turn gradient checkpointing on" if layout.stages[0].recomputed else ""
    return (
        f"Under the exported settings, use batches of {layout.micro_batch} with an accumulation of "
        f"{layout.accumulation}{checkpointing}, and set PYTORCH_CUDA_ALLOC_CONF={layout.allocator}. Those "
        "frameworks keep fp32 copies of 16-bit weights, which these figures lack: check the run with "
        "`memplan trace --world-size`, or the file with `memplan parallel --deepspeed`."
    )


def write_exports(
    found: LayoutsData, accelerate: Path | None, deepspeed: Path | None, node_size: int, dtype: str
) -> LayoutsData:
    """Writes the best layout as those frameworks' settings. Returns `found`, with a note on how to use them."""
    if not found.layouts:
        return found
    best = found.layouts[0]
    if accelerate:
        write_json(accelerate, accelerate_settings(best, node_size))
    if deepspeed:
        write_json(deepspeed, deepspeed_settings(best, dtype))
    return replace(found, assumptions=[_caveat(best), *found.assumptions])
