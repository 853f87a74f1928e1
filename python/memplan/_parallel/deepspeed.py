"""Reads DeepSpeed's settings, and models what a rank holds under them. Nothing here is traced or measured."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from memplan import _core
from memplan._files import read_json
from memplan._parallel.layout import Layouts
from memplan._parallel.request import Request
from memplan._parallel.search import Search
from memplan._sizes import format_size
from memplan.errors import BadInput, Unsupported

Fields = dict[str, Any]
_MAX_BYTES = 1 << 20
# Within this share of the limit, a model of another engine cannot tell.
_DOUBT = 0.15
# In elements: DeepSpeed's default, and the power and factor of the model's width that Trainer makes of "auto".
_BUCKETS = {
    "reduce_bucket_size": (5e8, (2, 1)),
    "allgather_bucket_size": (5e8, None),
    "stage3_prefetch_bucket_size": (5e7, (2, 0.9)),
    "stage3_param_persistence_threshold": (1e5, (1, 10)),
    "stage3_max_live_parameters": (1e9, None),
    "sub_group_size": (1e9, None),
}


class DeepSpeedSettings:
    def __init__(self, fields: object, name: str) -> None:
        if not isinstance(fields, dict):
            raise BadInput(f"{name} does not hold a JSON object")
        self._fields, self._name = fields, name
        self.notes: list[str] = []
        self.stage = self.number("zero_optimization.stage", 0, 0, least=0)
        if self.stage > 3:
            raise BadInput(f"{name}: zero_optimization.stage is {self.stage}, and ZeRO has stages 0 to 3")
        for key in ("tensor_parallel.autotp_size", "pipeline.stages", "sequence_parallel_size"):
            if self.number(key, 1, 1, least=0) > 1:
                raise Unsupported(f"{name} sets {key}, which is not modelled: leave it out, and use --tp or --pp alone")

    @staticmethod
    def read(path: Path) -> DeepSpeedSettings:
        return DeepSpeedSettings(read_json(path, _MAX_BYTES), str(path))

    def get(self, key: str) -> Any:
        value: Any = self._fields
        for part in key.split("."):
            if value is not None and not isinstance(value, dict):
                raise BadInput(f"{self._name}: what holds {key} is not an object")
            value = value.get(part) if value else None
        return value

    def number(self, key: str, default: float, auto: float, least: int = 1) -> int:
        value = self.get(key)
        if value == "auto":
            self.notes.append(f'{key} is "auto", taken as {int(auto):,}.')
        try:
            number = float(default if value is None else auto if value == "auto" else value)
        except (TypeError, ValueError, OverflowError):
            number = -1
        if not least <= number < 1e18 or isinstance(value, bool):
            raise BadInput(f'{self._name}: {key} is {str(value)[:40]!r}; give a number from {least} up, or "auto"')
        return int(number)

    def dtype(self) -> str | None:
        """None if the model's own holds."""
        for key, dtype in (("bf16", "bfloat16"), ("bfloat16", "bfloat16"), ("fp16", "float16")):
            if self.get(f"{key}.enabled") is True:
                return dtype
        if automatic := [key for key in ("bf16", "fp16") if self.get(f"{key}.enabled") == "auto"]:
            self.notes.append(f'{automatic[0]}.enabled is "auto", and follows the dtype of the weights.')
        return None if automatic else "float32"

    def offloads(self, what: str) -> bool:
        return self.get(f"zero_optimization.offload_{what}.device") in ("cpu", "nvme")

    def buckets(self, width: int) -> dict[str, int]:
        return {
            key: self.number(f"zero_optimization.{key}", default, auto[1] * width ** auto[0] if auto else default, 0)
            for key, (default, auto) in _BUCKETS.items()
        }

    def batches(self, gpus: int, batch: int) -> tuple[int, int]:
        """The rows of a micro-batch, and the accumulation."""
        if batch % gpus:
            raise BadInput(f"the batch of {batch} does not divide among {gpus} GPUs")
        if (written := self.number("train_batch_size", batch, batch)) != batch:
            self.notes.append(f"--batch {batch} is used, not the file's train_batch_size of {written}.")
        own, given = batch // gpus, self.get("gradient_accumulation_steps") not in (None, "auto")
        derived = max(1, own // self.number("gradient_accumulation_steps", 1, 1)) if given else own
        rows = self.number("train_micro_batch_size_per_gpu", derived, derived)
        if own % rows:
            raise BadInput(f"a GPU's {own} rows do not divide into micro-batches of {rows}")
        if not given:
            self.number("gradient_accumulation_steps", 1, own // rows)
        return rows, own // rows


def _holdings(settings: DeepSpeedSettings, search: Search, gpus: int, rows: int, recomputes: bool) -> dict[str, float]:
    facts, stage = search.survey.facts, settings.stage
    variant = search.survey.variants(1, rows)["whole"]
    trained, item = facts["trained_elements"], facts["trained_bytes"] / max(1, facts["trained_elements"])
    bucket = settings.buckets(
        facts["head"][3] if facts["head"] else (search.survey.anatomy["hidden"] or {"shape": [1]})["shape"][-1]
    )
    own = trained / (gpus if stage else 1)
    on_host, weights_on_host = stage and settings.offloads("optimizer"), stage == 3 and settings.offloads("param")
    parts = [variant.embedding, *variant.layers, variant.head]
    weights, unit = sum(part.weights for part in parts) - variant.tied, max(part.weights for part in parts)
    gathered = min(
        weights, item * (bucket["stage3_max_live_parameters"] + bucket["stage3_prefetch_bucket_size"]) + unit
    )
    overlaps = settings.get("zero_optimization.overlap_comm") in ((None, True) if stage == 3 else (True,))
    layers = [part.saved for part in variant.layers]
    saved = len(layers) * variant.hidden + max(layers, default=0) if recomputes else sum(layers)
    passes = saved + variant.head.saved + variant.head.temporary
    # The update makes fp32 gradients, of one sub-group at a time in stage 3.
    update = (
        0
        if on_host
        else 4 * (min(own, bucket["sub_group_size"]) if stage == 3 else own) + item * own * (stage in (1, 2))
    )
    return {
        "weights": (0 if weights_on_host else weights / gpus) + gathered if stage == 3 else weights,
        "gradients": item * trained
        if stage < 2
        else (0 if on_host else item * own) + max(part.gradients for part in parts),
        "optimizer state": 0
        if on_host
        else own * 4 * (facts["state_bytes"] / max(1, facts["trained_bytes"]) + (item < 4 or stage > 0)),
        "buckets": item * bucket["reduce_bucket_size"] * (2 if overlaps else 1) if stage else item * min(trained, 5e8),
        "activations" if passes >= update else "the update's temporaries": max(passes, update),
    }


def model_deepspeed(settings: DeepSpeedSettings, search: Search, request: Request, recomputes: bool) -> Layouts:
    gpus = request.world.size
    rows, accumulation = settings.batches(gpus, request.batch)
    held = _holdings(settings, search, gpus, rows, recomputes)
    # Holes between the blocks, under the default allocator.
    peak, limit = int(sum(held.values()) * 1.1), request.limit(1)
    degrees = (1, gpus, 1, 1) if settings.stage == 3 else (gpus, 1, 1, 1)
    variant = search.survey.variants(1, rows)["whole"]
    if recomputes:
        layers = [
            part._replace(backward_seconds=part.backward_seconds + part.forward_seconds) for part in variant.layers
        ]
        variant = variant._replace(layers=layers)
    cost = list(search.survey.optimizer_cost(request.settings.gpu))
    offloads = bool(settings.stage) and settings.offloads("optimizer")
    cost[2] = cost[3] * min(gpus, request.world.node_size) if offloads else cost[2]
    timed = _core.Workload([variant], tuple(cost), request.cluster(), request.batch, True).best_layout(degrees, 1 << 59)
    assert timed is not None
    count = len(variant.layers)
    layout = dict(zip(("dp", "shard", "tp", "pp"), degrees, strict=True)) | {
        "micro_batch": rows,
        "micro_batches": 1,
        "accumulation": accumulation,
        "offload_state": offloads,
        "output": "whole",
        "mixed_precision": None,
        "allocator": request.settings.allocator or "",
        "stages": [
            {
                "layers": count,
                "recomputed": count * recomputes,
                "offloaded": 0,
                "lightened": 0,
                "peak_reserved": peak,
                "host_bytes": 0,
            }
        ],
        "peak_reserved": peak,
        "seconds_per_step": timed["seconds_per_step"],
        "confirmed": False,
    }
    sizes = ", ".join(f"{format_size(int(size))} of {what}" for what, size in held.items())
    notes = [
        f"DeepSpeed's ZeRO stage {settings.stage} is modelled, not traced or measured: {sizes}, and a tenth more for "
        "fragmentation. Its buckets count elements.",
        *dict.fromkeys(settings.notes),
    ]
    if peak > limit * (1 + _DOUBT):
        reason = f"it needs about {format_size(peak)}, and may reserve {format_size(limit)}"
        return search.result([], [layout | {"reason": reason}], None, notes)
    found = search.result([layout], [], None, notes, "too_close" if peak > limit * (1 - _DOUBT) else "fits")
    return Layouts(found.to_dict() | {"out_of_memory": peak > limit})
