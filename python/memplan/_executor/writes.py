"""Tells whether tensors have been written to, for the measures that read them later than the script would.

A tensor's version counts the writes through its views and through detach(), but each result of `.data` has a version
of its own. So while such a measure is applied, those results are followed too.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from memplan._executor.paged import Paged
from memplan._executor.shared_hooks import SharedHooks
from memplan._torch.internals import StorageWeakRef, base_of, storage_id, version
from memplan._torch.patches import report_data_uses

_aliases = WeakIdKeyDictionary()  # each living result of .data, and its memory
_watches: weakref.WeakSet[WriteWatch] = weakref.WeakSet()


def _memory_of(tensor: torch.Tensor) -> int | None:
    if isinstance(tensor, Paged):
        return id(tensor.place)
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return None
    try:
        return storage_id(tensor)
    except NotImplementedError:  # under a torch.func transform
        return None


class WriteWatch:
    """It does not keep the tensors alive, so a plan can still free or offload them."""

    def __init__(self, tensors: Iterable[torch.Tensor | None]) -> None:
        watched = [base_of(each) for each in tensors if each is not None and not each.is_inference()]
        self._versions = [(weakref.ref(each), version(each)) for each in watched]
        # Each value keeps its key, which is an address, from being used again.
        self._memories = {
            memory: each.place if isinstance(each, Paged) else StorageWeakRef(each.untyped_storage())
            for each in watched
            if (memory := _memory_of(each)) is not None
        }
        self._aliases = [(alias, version(alias)) for alias, memory in _aliases.items() if memory in self._memories]
        self._was_written = False
        _watches.add(self)

    def _give_up(self) -> None:
        self._was_written, self._aliases, self._memories = True, [], {}

    def saw_write(self) -> bool:
        now = [*((each(), then) for each, then in self._versions), *self._aliases]
        if any(tensor is not None and version(tensor) != then for tensor, then in now):
            self._give_up()
        return self._was_written

    def note_alias(self, alias: torch.Tensor, memory: int) -> None:
        if memory in self._memories and not self.saw_write():
            self._aliases.append((alias, version(alias)))

    def note_replacement(self, memory: int | None) -> None:
        if memory in self._memories:
            self._give_up()


def _on_get(alias: torch.Tensor) -> None:
    if (memory := _memory_of(alias)) is not None and not alias.is_inference():
        _aliases[alias] = memory
        for watch in _watches:
            watch.note_alias(alias, memory)


def _on_set(tensor: torch.Tensor) -> None:
    for watch in _watches:
        watch.note_replacement(_memory_of(tensor))


# Whatever makes a WriteWatch joins this first.
data_uses = SharedHooks[object](lambda: [report_data_uses(_on_get, _on_set)])
