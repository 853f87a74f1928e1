"""What a script can observe of its own traced run, by the identities that tracer/identities.h gives to values."""

from __future__ import annotations

from msgspec import Struct


class Sightings(Struct, frozen=True):
    """Identities in the order in which they came up, each with its site in the trace."""

    identities: list[int]
    sites: list[int]


class Observations(Struct, frozen=True, kw_only=True):
    work: list[str]  # each call of a model, backward pass and update, in words
    values: dict[str, int]  # the losses, the saved tensors and the model's state, by a description of each
    read: Sightings  # what was copied to the host
    made: Sightings  # what any op computed, which shows where two runs part
