"""A traced rank's line to the other traced ranks. memplan's own process carries the messages."""

from __future__ import annotations

import base64
import collections
import threading
from typing import Any

from memplan._process import Channel

_MAX_MESSAGE_BYTES = 16 << 20


class Peers:
    """With no channel, this is the only rank that is traced."""

    def __init__(self, channel: Channel | None) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._counts: collections.Counter[str] = collections.Counter()
        self._met: set[int] = set()

    def _ask(self, *message: Any) -> str:
        if self._channel is None:
            return ""
        with self._lock:
            self._channel.send(message)
            return str(self._channel.receive())

    def _next(self, route: str) -> str:
        self._counts[route] += 1
        return f"{route} {self._counts[route]}"

    def meet(self, rank: int) -> None:
        """A rank that exchanges tensors with this one alone, as a pipeline's next stage does, is of another kind."""
        if rank not in self._met:
            self._met.add(rank)
            self._ask("meet", rank)

    def post(self, route: str, data: bytes) -> None:
        self._ask("post", self._next(route), base64.b64encode(data).decode() if len(data) <= _MAX_MESSAGE_BYTES else "")

    def collect(self, route: str, sender: int) -> bytes:
        """Waits for the route's next message. It is empty if the sender does not know it, or never sends it."""
        return base64.b64decode(self._ask("collect", self._next(route), sender))
