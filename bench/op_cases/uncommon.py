"""Ops that fewer models use, and the deterministic variants of common ones."""

from __future__ import annotations

from random import Random

import torch
import torch.nn.functional as F
from torch import nn

from op_cases import general
from op_cases.operands import FLOATS, backward, image, length, shape, tensor, variable


def embedding_bag(random: Random) -> None:
    table = variable(random, [length(random, 130_000, 2), length(random, 512, 8)], random.choice(FLOATS), 0)
    bags, mode = length(random, 4096), random.choice(("sum", "sum", "mean", "max"))
    ids = tensor(random, [bags * length(random, 32)], random.choice((torch.long, torch.long, torch.int32)), 0)
    weights = variable(random, ids.shape, table.dtype, 0) if mode == "sum" and random.random() < 0.3 else None
    offsets = tensor(random, [bags], ids.dtype, 0)
    with torch.set_grad_enabled(random.random() < 0.85):
        backward(random, F.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights))


def recurrent_cell(random: Random) -> None:
    dtype, features = random.choice(FLOATS), length(random, 1024, 8)
    kind = random.choice((nn.GRUCell, nn.LSTMCell))
    cell = kind(features, length(random, 1024, 8), random.random() < 0.8, device="cuda", dtype=dtype)
    output = cell(variable(random, [length(random, 512), features], dtype))
    backward(random, output[0] if kind is nn.LSTMCell else output)


def selection(random: Random) -> None:
    x = variable(random, shape(random, random.choice((1, 2, 2, 3)), length(random, 1 << 22, 8)), random.choice(FLOATS))
    dim = random.choice((-1, -1, 0))
    cases = [
        lambda: x.median(dim)[0], lambda: x.median(), lambda: x.kthvalue(1, dim)[0], lambda: x.cummax(dim)[0],
        lambda: x.detach().cumprod(dim), lambda: x.detach().logcumsumexp(dim),
        lambda: torch.multinomial(x.detach().flatten(0, max(0, x.dim() - 2)), 1),
        lambda: torch.multinomial(x.detach().flatten(0, max(0, x.dim() - 2)), length(random, 64, 2), True),
        lambda: torch.searchsorted(x.detach(), x.detach()),
        lambda: torch.bucketize(x.detach(), x.detach().flatten()[:64]),
    ]  # fmt: skip
    backward(random, random.choice(cases)())


def warping(random: Random) -> None:
    batch, side, dtype = length(random, 16), length(random, 96, 4), random.choice(FLOATS)
    x = image(random, [batch, 4 * length(random, 32), side, side], dtype)
    grid = variable(random, [batch, length(random, 96), length(random, 96), 2], dtype)
    cases = [
        lambda: F.grid_sample(x, grid, align_corners=random.random() < 0.5),
        lambda: F.interpolate(x, scale_factor=0.5, mode=random.choice(("bilinear", "bicubic")), antialias=True),
        lambda: F.fold(x.flatten(2), 2 * side, 2, stride=2),
        lambda: F.pixel_shuffle(x, 2),
    ]
    backward(random, random.choice(cases)())


def deterministic(random: Random) -> None:
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        random.choice((general.indexing, general.indexing, general.scan_and_sort, general.embedding))(random)
    finally:
        torch.use_deterministic_algorithms(False)


FAMILIES = {family.__name__: family for family in (embedding_bag, recurrent_cell, selection, warping, deterministic)}
