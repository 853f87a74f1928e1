"""Measures the ops that a trace found no measurement for."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence

from memplan import _core
from memplan._cache import Cache
from memplan._probe import Probe, Unmeasurable
from memplan._trace_script import Traced
from memplan.errors import BadInput

_MAX_ROUNDS = 4
_SECONDS_BETWEEN_SAVES = 2
# These allocate their results and nothing else, which for an optimizer would be the size of the model.
# repeat_interleave checks its operand's values, so blank ones would fail.
_LEFT_TO_RULES = re.compile(
    r"aten::(empty|_foreach_(?!norm|max)|_fused_(adam|sgd|adagrad)|_amp_|_assert|repeat_interleave)"
)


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


def calibrate(trace: Callable[[], Traced], gpu: str, tell: Callable[[str], None]) -> int:
    """Returns how many calls it tried to measure.

    A measured result may have other sizes or strides than the rules gave, and so lead to new calls: hence the rounds.
    """
    tried: set[str] = set()
    with Probe() as probe:
        for _ in range(_MAX_ROUNDS):
            calls = [call for call in trace().unmeasured if call not in tried and not _LEFT_TO_RULES.match(call)]
            if probe.platform.gpu != _core.find_gpu(gpu).device_name:
                raise BadInput(f"this machine's {probe.platform.gpu} cannot measure for {gpu}")
            tried.update(calls)
            _measure_all(probe, calls, tell)
            if not probe.has_surprises():
                break
    return len(tried)
