"""Searches for the largest size that fits, in few traces."""

from __future__ import annotations

from collections.abc import Callable

_NEWTON_STEPS = 5
_FARTHEST_JUMP = 256

# Given a size, it says whether that fits, and guesses the size that would just fill the limit.
Probe = Callable[[int], tuple[bool, float]]


def find_largest(probe: Probe, most: int) -> int:
    """Returns a size up to `most` that fits while the next does not, or 0 if even 1 does not fit.

    It follows the probe's guesses at first, and bisects if those do not settle. Reserved memory is not
    monotonic in the size, so both sides of the boundary are always probed.
    """
    fitting, failing, size, probes = 0, most + 1, 1, 0
    while failing - fitting > 1:
        fits, guess = probe(size)
        fitting, failing, probes = (size, failing, probes + 1) if fits else (fitting, size, probes + 1)
        if probes > _NEWTON_STEPS:
            guess = (fitting + failing) / 2 if failing <= most else 2 * fitting
        size = max(fitting + 1, min(int(min(guess, _FARTHEST_JUMP * size)), failing - 1))
    return fitting
