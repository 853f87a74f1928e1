"""A traced rank's line to the other traced ranks. memplan's own process carries the messages."""

from __future__ import annotations

import collections
import threading

from memplan._base.processes import Channel
from memplan._formats.messages import Collect, Delivery, FromRank, Meet, Post

_MAX_MESSAGE_BYTES = 16 << 20


class Peers:
    """With no channel, this is the only rank that is traced."""

    def __init__(self, channel: Channel | None) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._met: set[int] = set()

    def _ask(self, message: FromRank) -> bytes:
        if self._channel is None:
            return b""
        with self._lock:
            self._channel.send(message)
            return self._channel.receive(Delivery).data

    def _next(self, route: str) -> str:
        self._counts[route] += 1
        return f"{route} {self._counts[route]}"

    def meet(self, rank: int) -> None:
        """Asks for `rank` to be traced too. A direct partner, such as the next stage, may do other work."""
        if rank not in self._met:
            self._met.add(rank)
            self._ask(Meet(rank))

    def post(self, route: str, data: bytes) -> None:
        self._ask(Post(self._next(route), data if len(data) <= _MAX_MESSAGE_BYTES else b""))

    def collect(self, route: str, sender: int) -> bytes:
        """Waits for the route's next message. It is empty if the sender does not know it, or never sends it."""
        return self._ask(Collect(self._next(route), sender))
