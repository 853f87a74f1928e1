"""Where the bytes of a paged tensor live."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch

from memplan._executor.link import Host, Link, Span


class Home(abc.ABC):
    def __init__(self, link: Link) -> None:
        self.link = link
        self.update: Future[Any] | None = None  # an update on the CPU, which every use waits for
        # An update on the CPU of only a part of the home. Others may read the rest meanwhile, but not write it back.
        self.partial_update: Future[Any] | None = None

    def wait_for_update(self) -> None:
        if self.update:
            self.update.result()

    def wait_to_write(self) -> None:
        if self.partial_update:
            self.partial_update.result()

    @abc.abstractmethod
    def on_device(self, modifies: bool) -> contextlib.AbstractContextManager[tuple[torch.Tensor, int]]:
        """A buffer on the device, and the offset in it of the home's bytes."""

    @abc.abstractmethod
    def on_host(self) -> torch.Tensor:
        """The bytes, which are current until the next use on the device."""

    def forget_copy(self) -> None:  # noqa: B027
        """Drops any copy on the device, which a write on the host makes stale."""


class LooseHome(Home):
    """Host memory of its own, which is copied in, and back out, around each use."""

    def __init__(self, link: Link, host: Host) -> None:
        super().__init__(link)
        self.host = host

    @contextlib.contextmanager
    def on_device(self, modifies: bool) -> Iterator[tuple[torch.Tensor, int]]:
        self.wait_for_update()
        buffer = torch.empty(self.host.size, dtype=torch.uint8, device=self.link.device)
        self.link.fetch(self.host, Span.of(buffer)).finish()
        yield buffer, 0
        if modifies:
            self.link.send(Span.of(buffer), self.host).finish()

    def on_host(self) -> torch.Tensor:
        self.wait_for_update()
        return self.host.tensor()


class DeviceHome(Home):
    """A tensor that went back to the device. The paged aliases that the script still holds follow it there."""

    def __init__(self, link: Link, tensor: torch.Tensor) -> None:
        super().__init__(link)
        self._tensor = tensor.detach()

    def on_device(self, modifies: bool) -> contextlib.AbstractContextManager[tuple[torch.Tensor, int]]:
        return contextlib.nullcontext((self._tensor, 0))

    def on_host(self) -> torch.Tensor:
        """Nothing updates it on the CPU, and the other callers copy what they get."""
        return self._tensor
