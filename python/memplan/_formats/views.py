"""What a worker records about its private view of the files, so that memplan can tell what was written there."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

from msgspec import Struct

# What keeps a program's writes from the real files, from the strongest to the weakest.
Guard = Literal["namespace", "user-namespace", "landlock", "python"]
GUARDS: tuple[Guard, ...] = get_args(Guard)


class Entered(Struct, frozen=True, tag=True):
    """The view is in place."""

    guard: Guard


class Layer(Struct, frozen=True, tag=True):
    """In a namespace: overlayfs keeps the changes below the real `folder` in `upper`."""

    folder: str
    upper: str


class Diverted(Struct, frozen=True, tag=True):
    """Without a namespace: the real `entry` now stands at the name `slot`. None stands for a deletion."""

    slot: str
    entry: str | None


class Downloaded(Struct, frozen=True, tag=True):
    """torch.hub finished this file. A later write would change its size or its time."""

    path: str
    size: int
    modified_ns: int


ViewEvent: TypeAlias = Entered | Layer | Diverted | Downloaded
