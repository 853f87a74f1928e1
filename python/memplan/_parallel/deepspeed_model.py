"""A formula for what a rank holds under DeepSpeed's settings. DeepSpeed itself is not traced or measured."""

from __future__ import annotations

from typing import cast

from msgspec.structs import asdict, replace

from memplan._base.sizes import format_size
from memplan._formats.layouts import Degrees, LayoutData, LayoutsData, RejectedLayout, Rejection, StageData
from memplan._native import _core
from memplan._parallel.deepspeed import DeepSpeedSettings
from memplan._parallel.parts import ModelCosts
from memplan._parallel.request import Request
from memplan._parallel.search import Search
from memplan._parallel.workload import Variant, Workload

# Within this share of the limit, a formula cannot tell whether the run fits.
_DOUBT = 0.15
# For the holes between blocks, under the default allocator.
_FRAGMENTATION = 1.1


def _holdings(
    settings: DeepSpeedSettings, costs: ModelCosts, variant: Variant, gpus: int, recomputes: bool
) -> list[tuple[str, float]]:
    """What a rank holds at its peak, with each part's name for the report."""
    facts, zero = costs.facts, settings.zero_stage
    trained, item = facts.trained_elements, facts.trained_bytes / max(1, facts.trained_elements)
    hidden_width = costs.anatomy.hidden.shape[-1] if costs.anatomy.hidden else 1
    bucket = settings.buckets(facts.head.inputs if facts.head else hidden_width)
    own = trained / (gpus if zero else 1)
    state_on_host, weights_on_host = zero and settings.offloads("optimizer"), zero == 3 and settings.offloads("param")
    parts = [variant.embedding, *variant.layers, variant.head]

    weights = sum(part.weights for part in parts) - variant.tied
    if zero == 3:
        in_flight = item * (bucket["stage3_max_live_parameters"] + bucket["stage3_prefetch_bucket_size"])
        gathered = min(weights, in_flight + max(part.weights for part in parts))
        weights = (0 if weights_on_host else weights / gpus) + gathered
    gradients = item * trained
    if zero >= 2:
        gradients = (0 if state_on_host else item * own) + max(part.gradients for part in parts)
    state = update = 0.0
    if not state_on_host:
        has_fp32_copy = item < 4 or zero > 0
        state = own * 4 * (costs.state_bytes / max(1, facts.trained_bytes) + has_fp32_copy)
        # The update makes fp32 gradients. ZeRO-3 makes them for one sub-group at a time.
        update = 4 * (min(own, bucket["sub_group_size"]) if zero == 3 else own) + item * own * (zero in (1, 2))
    overlaps = settings.get("zero_optimization.overlap_comm") in ((None, True) if zero == 3 else (True,))
    buckets = item * bucket["reduce_bucket_size"] * (2 if overlaps else 1) if zero else item * min(trained, 5e8)
    layers = [part.saved for part in variant.layers]
    saved = len(layers) * variant.hidden + max(layers, default=0) if recomputes else sum(layers)
    passes = saved + variant.head.saved + variant.head.temporary
    return [
        ("weights", weights),
        ("gradients", gradients),
        ("optimizer state", state),
        ("buckets", buckets),
        ("activations", passes) if passes >= update else ("the update's temporaries", update),
    ]


def _seconds(
    costs: ModelCosts, variant: Variant, request: Request, degrees: Degrees, recomputes: bool, offloads: bool
) -> float:
    """A step is taken to last as long as under FSDP with the same degrees."""
    if recomputes:
        layers = [
            replace(each, backward_seconds=each.backward_seconds + each.forward_seconds) for each in variant.layers
        ]
        variant = replace(variant, layers=layers)
    optimizer = costs.optimizer_cost(request.settings.gpu)
    if offloads:
        optimizer = replace(optimizer, seconds=optimizer.host_seconds * min(degrees.gpus, request.world.node_size))
    workload = Workload(
        variants=[variant], optimizer=optimizer, cluster=request.cluster, batch=request.batch, is_portable=True
    )
    timed = _core.Workload(workload).best_layout(degrees, 1 << 59)
    assert timed is not None
    return timed["seconds_per_step"]


def model_deepspeed(settings: DeepSpeedSettings, search: Search, request: Request, recomputes: bool) -> LayoutsData:
    gpus = request.world.size
    rows, accumulation = settings.batches(gpus, request.batch)
    (variant,) = search.costs.variants(1, rows, may_chunk=False)
    held = _holdings(settings, search.costs, variant, gpus, recomputes)
    peak, limit = int(sum(size for _, size in held) * _FRAGMENTATION), request.limit(1)
    degrees = Degrees.of({"shard" if settings.zero_stage == 3 else "dp": gpus})
    offloads, layers = bool(settings.zero_stage) and settings.offloads("optimizer"), len(variant.layers)
    stage = StageData(
        layers=layers, recomputed=layers * recomputes, offloaded=0, lightened=0, peak_reserved=peak, host_bytes=0
    )
    layout = LayoutData(
        **degrees.by_name,
        micro_batch=rows,
        micro_batches=1,
        accumulation=accumulation,
        offload_state=offloads,
        output="whole",
        mixed_precision=None,
        allocator=request.settings.allocator or "",
        stages=[stage],
        peak_reserved=peak,
        seconds_per_step=_seconds(search.costs, variant, request, degrees, recomputes, offloads),
        confirmed=False,
    )
    sizes = ", ".join(f"{format_size(int(size))} of {what}" for what, size in held)
    notes = [
        f"DeepSpeed's ZeRO stage {settings.zero_stage} is modelled, not traced or measured: {sizes}, and a tenth more "
        "for fragmentation. Its buckets count elements.",
        *dict.fromkeys(settings.notes),
    ]
    if peak > limit * (1 + _DOUBT):
        reason = f"it needs about {format_size(peak)}, and may reserve {format_size(limit)}"
        return search.result([], [cast(Rejection, RejectedLayout(**asdict(layout), reason=reason))], None, notes)
    verdict = "too_close" if peak > limit * (1 - _DOUBT) else "fits"
    return replace(search.result([layout], [], None, notes), verdict=verdict, out_of_memory=peak > limit)
