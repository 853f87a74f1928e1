"""Seeded random programs of allocations and frees."""

from __future__ import annotations

from collections.abc import Iterator
from random import Random
from typing import NamedTuple

MIB = 1 << 20
STREAMS = 3
# The kinds of private pool. A released plain pool is replaced by one with a new number.
LENDING_POOL, UNSPLIT_POOL, FIRST_PLAIN_POOL = 1, 2, 3


class Action(NamedTuple):
    name: str
    block: int = 0
    size: int = 0
    stream: int = 0
    pool: int = 0


def _size(random: Random) -> int:
    size = int(2 ** random.uniform(*random.choice(((0, 21), (19, 25), (23, 27.5)))))
    return max(1, size) if random.random() < 0.7 else -(-size // MIB) * MIB


def program(seed: int, length: int, private_pools: bool = False) -> Iterator[Action]:
    random, live, plain_pool = Random(seed), [], FIRST_PLAIN_POOL
    for block in range(length):
        draw = random.random()
        if draw < 0.004:
            yield Action("empty_cache")
        elif private_pools and draw < 0.012:
            yield Action("release_pool", pool=plain_pool)
            plain_pool += 1
        elif live and draw < 0.06:
            yield Action("record_stream", random.choice(live), stream=random.randrange(STREAMS))
        elif live and draw < 0.15 + 0.35 * len(live) / 70:
            yield Action("free", live.pop(random.randrange(len(live))))
        else:
            live.append(block)
            pool = (
                random.choice((0,) * 12 + (LENDING_POOL, UNSPLIT_POOL, plain_pool, plain_pool)) if private_pools else 0
            )
            yield Action("allocate", block, _size(random), random.choice((0, *range(STREAMS))), pool)
