"""Measures the local GPU, and the ops that a trace found no measurement for."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Sequence

from memplan._cache import Cache
from memplan._gpu_profile import GpuProfile
from memplan._gpus import built_in_gpus, local_memory_in_use
from memplan._probe import Probe, Unmeasurable
from memplan._process import Worker
from memplan._sizes import format_size
from memplan._trace_script import Traced
from memplan.errors import BadInput, MemplanError, Unsupported

_MAX_ROUNDS = 4
_MAX_PROFILE_SECONDS = 600
_CONTEXT_MARGIN = 128 << 20
_SECONDS_BETWEEN_SAVES = 2
# These allocate their results and nothing else, which for an optimizer would be the size of the model.
# repeat_interleave checks its operand's values, so blank ones would fail.
_LEFT_TO_RULES = re.compile(
    r"aten::(empty|_foreach_(?!norm|max)|_fused_(adam|sgd|adagrad)|_amp_|_assert|repeat_interleave)"
)


def profile_name(device_name: str, total_memory: int) -> str:
    """As the built-in profiles are named: "NVIDIA RTX A6000" is rtxa6000-48gb."""
    if built_in := [gpu.name for gpu in built_in_gpus() if gpu.device_name == device_name]:
        return built_in[0]
    family = re.sub(r"nvidia|geforce|tesla|[^a-z0-9]", "", device_name.lower()) or "gpu"
    # CUDA sees a little less than the size on the box.
    return f"{family}-{2 * math.ceil(total_memory / 2**31)}gb"


def measure_profile() -> GpuProfile:
    """Measures the local GPU, and keeps the profile in the cache."""
    held_by_others = local_memory_in_use()
    with Worker("gpu_profile", environment={"PYTORCH_CUDA_ALLOC_CONF": "backend:native"}, quiet=True) as worker:
        try:
            answer = worker.channel.receive() if worker.channel.is_ready(_MAX_PROFILE_SECONDS) else None
        except EOFError:
            answer = None
    if answer is None or "error" in answer:
        raise Unsupported(f"could not measure the GPU: {answer['error'] if answer else 'the process died or hung'}")
    context = answer.pop("outside_allocator") - held_by_others
    if context <= 0 or held_by_others > answer["total_memory"] / 4:
        raise MemplanError(f"other processes held {format_size(held_by_others)} of the GPU: calibrate when it is idle")
    name = profile_name(answer["device_name"], answer["total_memory"])
    gpu = GpuProfile(name=name, context=context, context_margin=_CONTEXT_MARGIN, measured=True, **answer)
    Cache().store([], [gpu])
    return gpu


def _measure_all(probe: Probe, calls: Sequence[str], tell: Callable[[str], None]) -> None:
    """Saves as it goes, so that an interrupted run keeps what it measured."""
    cache, unsaved, saved_at = Cache(), [], time.monotonic()
    for done, call in enumerate(calls, 1):
        try:
            unsaved.append((probe.platform, call, probe.measure(call)))
        except Unmeasurable as error:
            tell(f"could not measure {call.partition('(')[0]}: {error}")
        if done == len(calls) or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
            cache.store(unsaved)
            unsaved, saved_at = [], time.monotonic()
            tell(f"measured {done} of {len(calls)} calls")


def calibrate(trace: Callable[[], Traced], gpu: GpuProfile, tell: Callable[[str], None]) -> int:
    """Returns how many calls it tried to measure.

    A measured result may have other sizes or strides than the rules gave, and so lead to new calls: hence the rounds.
    """
    tried: set[str] = set()
    with Probe(compare_on=gpu) as probe:
        for _ in range(_MAX_ROUNDS):
            calls = [call for call in trace().unmeasured if call not in tried and not _LEFT_TO_RULES.match(call)]
            if probe.platform.gpu != gpu.device_name:
                raise BadInput(f"this machine's {probe.platform.gpu} cannot measure for {gpu.name}")
            tried.update(calls)
            _measure_all(probe, calls, tell)
            if not probe.has_surprises():
                break
    return len(tried)
