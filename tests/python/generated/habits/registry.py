"""The list of habits."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Habit:
    begin: Callable  # takes the Script, once: before the plan is applied, or at the start of a step
    is_setup: bool = False  # it can only begin before the plan is applied
    needs_whole_batch: bool = False  # micro-batches would change its mathematics, as they are allowed to
    needs_exact: bool = False  # its precision is too low to tell rounding from a fault


HABITS: dict[str, Habit] = {}


def habit(begin=None, **traits):
    if begin is None:
        return lambda begin: habit(begin, **traits)
    assert begin.__name__ not in HABITS
    HABITS[begin.__name__] = Habit(begin, **traits)
    return begin
