"""Random operands."""

from __future__ import annotations

from collections.abc import Sequence
from random import Random

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def length(random: Random, most: int, least: int = 1) -> int:
    """Spread evenly over orders of magnitude, and round as often as not."""
    value = round(least * (most / least) ** random.random())
    return value if value < 16 or random.random() < 0.5 else value // 8 * 8


def shape(random: Random, rank: int, elements: int) -> list[int]:
    sizes = []
    for left in range(rank, 0, -1):
        sizes.append(max(1, elements) if left == 1 else length(random, max(1, int(elements ** (2 / (left + 1))))))
        elements //= sizes[-1]
    random.shuffle(sizes)
    return sizes


def tensor(random: Random, sizes: Sequence[int], dtype: torch.dtype, odd: float = 0.35) -> torch.Tensor:
    """With probability `odd`: permuted, sliced, stepped or broadcast."""
    sizes = list(sizes)
    kind = random.choice(("permuted", "permuted", "sliced", "stepped", "broadcast"))
    if not sizes or random.random() >= odd:
        return torch.zeros(sizes, dtype=dtype, device="cuda")
    if kind == "permuted":
        return torch.empty_permuted(sizes, random.sample(range(len(sizes)), len(sizes)), dtype=dtype, device="cuda")
    dim = random.randrange(len(sizes))
    stored = {"sliced": sizes[dim] + 8, "stepped": sizes[dim] * 2, "broadcast": 1}[kind]
    whole = torch.zeros([*sizes[:dim], stored, *sizes[dim + 1 :]], dtype=dtype, device="cuda")
    if kind == "broadcast":
        return whole.expand(sizes)
    start = random.choice((0, 1, 8))
    return whole[
        (slice(None),) * dim + (slice(None, None, 2) if kind == "stepped" else slice(start, start + sizes[dim]),)
    ]


def variable(random: Random, sizes: Sequence[int], dtype: torch.dtype, odd: float = 0.35) -> torch.Tensor:
    return tensor(random, sizes, dtype, odd).detach().requires_grad_()


def image(random: Random, sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if len(sizes) > 3 and random.random() < 0.4:
        layout = torch.channels_last if len(sizes) == 4 else torch.channels_last_3d
        return torch.empty(sizes, dtype=dtype, device="cuda", memory_format=layout).requires_grad_()
    return variable(random, sizes, dtype, odd=0.15)


def backward(random: Random, output: torch.Tensor, odd: float = 0.25) -> None:
    if output.requires_grad:
        like = random.random() >= odd
        output.backward(torch.empty_like(output) if like else tensor(random, output.shape, output.dtype, odd=0.7))
