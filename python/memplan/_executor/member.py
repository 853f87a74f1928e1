"""One parameter of a chunk, as one optimizer trains it."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from memplan._executor.link import Host, Link, Span, Transfer
from memplan._executor.ownership import is_movable, owns_its_memory, script_holds_entry, script_holds_gradient
from memplan._executor.paged import Paged, Place
from memplan._executor.spent import Spent
from memplan._torch.internals import storage_id, unobserved


@dataclasses.dataclass(eq=False)
class Member:
    parameter: torch.Tensor
    group: int | None = None  # in the optimizer, as of this step. None if the script has taken it out.
    position: int = 0  # in that group
    is_shared: bool = False  # with another optimizer
    _aliased_gradient: int | None = None  # the id of its storage
    _gradient_host: Host | None = None
    _gradient_place: weakref.ref[Place] | None = None

    def has_gradient(self) -> bool:
        gradient = self.parameter.grad
        return gradient.contents.is_known if isinstance(gradient, Spent) else gradient is not None

    def realize_gradient(self) -> None:
        """Replaces a spent gradient that the script has zeroed by an ordinary tensor."""
        if isinstance(gradient := self.parameter.grad, Spent) and gradient.contents.is_known:
            with unobserved():
                self.parameter.grad = gradient.give_up()

    def look_for_gradient_aliases(self) -> None:
        """Not in the gradient's own hook, during which autograd holds an alias too."""
        gradient = self.parameter.grad
        is_aliased = gradient is not None and is_movable(gradient) and not owns_its_memory(gradient)
        self._aliased_gradient = storage_id(gradient) if gradient is not None and is_aliased else None

    def gradient_is_held(self) -> bool:
        """Whether the script can reach it by another way than .grad. It then has to stay the tensor that it is."""
        if not is_movable(self.parameter.grad):
            return False
        if script_holds_gradient(self.parameter):
            return True
        assert self.parameter.grad is not None
        # After backward(create_graph=True), a paged copy would lose the gradient's own graph.
        return self.parameter.grad.requires_grad or self._aliased_gradient == storage_id(self.parameter.grad)

    def send_gradient(self, link: Link) -> list[Transfer]:
        """Makes .grad a paged tensor, which clipping and accumulation can go on using."""
        if self.gradient_is_held() or not is_movable(gradient := self.parameter.grad):
            return []
        assert gradient is not None
        host = self._gradient_host
        # The script may have kept the gradient of an earlier step, which then keeps its memory.
        if host is None or host.size != gradient.nbytes or (self._gradient_place and self._gradient_place()):
            host = self._gradient_host = link.host(gradient.nbytes)
        transfer, place = link.send(Span.of(gradient), host), Place.loose(link, host)
        self.parameter.grad, self._gradient_place = Paged.over(place, gradient), weakref.ref(place)
        return [transfer]


def held_entries(state: Mapping[str, Any]) -> set[str]:
    """The keys of the optimizer's tensors that have to stay on the device, because the script holds them too."""
    return {key for key in state if is_movable(state[key]) and script_holds_entry(state, key)}


def paged_entry(link: Link, like: torch.Tensor, pinned: bool) -> tuple[Paged, Host]:
    """Room on the host for a tensor of the optimizer's state."""
    host = link.host(like.nbytes, pinned)
    return Paged.over(Place.loose(link, host), like, has_address=True), host
