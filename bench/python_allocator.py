"""PyTorch's default allocator in plain Python, as the peer of bench/replay_speed.py."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable

MIB = 1 << 20


class Block:
    __slots__ = ("address", "free", "next", "pool", "previous", "size")

    def __init__(self, address: int, size: int, pool: list[tuple[int, int, Block]]) -> None:
        self.address, self.size, self.pool = address, size, pool
        self.previous: Block | None = None
        self.next: Block | None = None
        self.free = False

    def join_pool(self) -> None:
        self.free = True
        bisect.insort(self.pool, (self.size, self.address, self))

    def leave_pool(self) -> None:
        del self.pool[bisect.bisect_left(self.pool, (self.size, self.address))]
        self.free = False

    def absorb_next(self) -> None:
        self.size += self.next.size
        self.next = self.next.next
        if self.next:
            self.next.previous = self


class Allocator:
    def __init__(self) -> None:
        self.pools: dict[tuple[bool, int], list[tuple[int, int, Block]]] = defaultdict(list)
        self.allocated = self.peak_allocated = self.reserved = 0

    def allocate(self, request: int, stream: int) -> Block:
        size = -(-request // 512) * 512
        small = size <= MIB
        pool = self.pools[small, stream]
        index = bisect.bisect_left(pool, (size,))
        if index < len(pool):
            block = pool.pop(index)[2]
            block.free = False
        else:
            segment = 2 * MIB if small else 20 * MIB if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB
            self.reserved += segment
            block = Block(-self.reserved, segment, pool)
        if block.size - size > (0 if small else MIB):
            rest = Block(block.address + size, block.size - size, pool)
            rest.previous, rest.next = block, block.next
            if rest.next:
                rest.next.previous = rest
            block.size, block.next = size, rest
            rest.join_pool()
        self.allocated += block.size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        if block.next and block.next.free:
            block.next.leave_pool()
            block.absorb_next()
        if block.previous and block.previous.free:
            block = block.previous
            block.leave_pool()
            block.absorb_next()
        block.join_pool()


def replay(events: Iterable[tuple[int, int, int, int, int]]) -> tuple[int, int]:
    allocator, live = Allocator(), {}
    for sign, number, size, stream, _ in events:
        if sign > 0:
            live[number] = allocator.allocate(size, stream)
        else:
            allocator.free(live.pop(number))
    return allocator.peak_allocated, allocator.reserved
