"""Hooks into the whole process, installed once however many plans need them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

Member = TypeVar("Member")


class SharedHooks(Generic[Member]):
    """Members are held weakly, so a model whose plan is never removed can still be freed."""

    def __init__(self, install: Callable[[], list[Callable[[], None]]]) -> None:
        self.members: weakref.WeakSet[Member] = weakref.WeakSet()
        self._install = install
        self._undo: list[Callable[[], None]] = []

    def join(self, member: Member) -> None:
        self._undo = self._undo or self._install()
        self.members.add(member)

    def leave(self, member: Member) -> None:
        self.members.discard(member)
        while self._undo and not self.members:
            self._undo.pop()()
