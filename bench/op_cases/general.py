"""The families of common training, apart from attention, convolutions and RNNs."""

from __future__ import annotations

from random import Random

import torch
import torch.nn.functional as F

from op_cases.operands import FLOATS, backward, image, length, shape, tensor, variable


def _any(random: Random, most: int = 1 << 24, ranks: tuple[int, ...] = (1, 2, 2, 3, 4)) -> torch.Tensor:
    return variable(random, shape(random, random.choice(ranks), length(random, most, 8)), random.choice(FLOATS))


def _indices(random: Random, sizes: list[int]) -> torch.Tensor:
    return tensor(random, sizes, torch.long, odd=0.15)


def _pictures(random: Random, dims: tuple[int, ...] = (2, 2, 2, 2, 1, 3)) -> torch.Tensor:
    rank = random.choice(dims)
    sides = [length(random, {1: 2048, 2: 96, 3: 24}[rank], 4)] * rank
    return image(random, [length(random, 32), 4 * length(random, 64), *sides], random.choice(FLOATS))


def matmul_operands(random: Random) -> tuple[str, list[torch.Tensor]]:
    op, dtype = random.choice(("matmul", "addmm", "bmm")), random.choice(FLOATS)
    batch, rows, inner, columns = length(random, 12), *(length(random, 1024) for _ in range(3))
    if op == "addmm":
        bias = random.choice(([columns], [columns], [1, columns], [rows, columns], [rows, 1], []))
        sizes = [bias, [rows, inner], [inner, columns]]
    elif op == "bmm":
        sizes = [[batch, rows, inner], [batch, inner, columns]]
    else:
        left = random.choice(([rows, inner], [rows, inner], [batch, rows, inner], [2, batch, rows, inner], [inner]))
        sizes = [left, random.choice(([inner, columns], [inner, columns], [batch, inner, columns], [inner]))]
    return op, [tensor(random, each, dtype, odd=0.6) for each in sizes]


def matmul(random: Random) -> None:
    op, operands = matmul_operands(random)
    backward(random, getattr(torch, op)(*(operand.detach().requires_grad_() for operand in operands)))


def other_matmul(random: Random) -> None:
    dtype, kind = random.choice(FLOATS), random.randrange(5)
    batch, rows, inner, columns = length(random, 8), *(16 * length(random, 48) for _ in range(3))
    left, right = variable(random, [batch, rows, inner], dtype), variable(random, [batch, inner, columns], dtype)
    if kind < 2:
        bias = variable(random, [batch, rows, columns][kind:], dtype)
        backward(random, (torch.baddbmm, torch.addbmm)[kind](bias, left, right, beta=random.choice((0, 1))))
    elif kind < 4:
        tokens, experts = variable(random, [rows, inner], dtype, 0), variable(random, [batch, columns, inner], dtype, 0)
        ends = torch.zeros(batch, dtype=torch.int32, device="cuda")
        backward(random, torch._grouped_mm(tokens, experts.transpose(1, 2), ends), odd=0)
    else:
        a, b = (tensor(random, [n, inner], torch.float8_e4m3fn, 0) for n in (rows, columns))
        scales = [(), ()] if random.random() < 0.5 else [(rows, 1), (1, columns)]
        torch._scaled_mm(a, b.t(), *(tensor(random, s, torch.float32, 0) for s in scales), out_dtype=torch.bfloat16)


def reduction(random: Random) -> None:
    x = _any(random, 1 << 30 if random.random() < 0.03 else 1 << 26)
    dims = random.sample(range(x.dim()), random.randint(1, x.dim()))
    keep = random.random() < 0.5
    cases = [
        *[
            lambda: x.sum(dims, keep), lambda: x.mean(dims, keep), lambda: torch.linalg.vector_norm(x, 2, dims, keep),
        ] * 2,
        lambda: x.sum(dims, keep, dtype=random.choice(FLOATS)),
        lambda: torch.linalg.vector_norm(x, random.choice((1, 2, float("inf"))), dims, keep, dtype=torch.float32),
        lambda: x.amax(dims, keep), lambda: x.amin(dims, keep), x.max, x.min, x.argmax,
        lambda: x.max(dims[0], keep)[0], lambda: x.min(dims[0])[0], lambda: x.argmax(dims[0]),
        lambda: x.var(dims, keepdim=keep), lambda: x.std(dims), lambda: torch.var_mean(x, dims)[0],
        lambda: x.detach().prod(dims[0]), lambda: x.nansum(dims), lambda: x.aminmax(dim=dims[0])[0].detach(),
        lambda: (x > 0).all(), lambda: (x > 0).any(dims[0]), lambda: x.any(), lambda: (x > 0).sum(dims),
        lambda: x.long().sum(dims), lambda: x.int().sum(dims), lambda: x.long().max(), lambda: x.count_nonzero(dims),
    ]  # fmt: skip
    backward(random, random.choice(cases)())


def scan_and_sort(random: Random) -> None:
    x = _any(random, 1 << 23, (1, 1, 2, 2, 3))
    x = x if random.random() < 0.6 else x.detach().to(random.choice((torch.long, torch.long, torch.int32)))
    dim = random.choice((-1, -1, 0))
    cases = [
        lambda: x.cumsum(dim), lambda: x.sort(dim=dim, stable=random.random() < 0.5)[0], lambda: x.argsort(dim),
        lambda: x.topk(length(random, min(x.size(dim), 8192)), dim, sorted=random.random() < 0.7)[0],
        lambda: x.topk(length(random, min(x.size(dim), 8)), dim)[0], lambda: x.nonzero(),
        lambda: (x > 0).nonzero(), lambda: torch.randperm(x.numel(), device="cuda"),
        lambda: torch.histc(x.detach().float(), 64, 0, 63),
    ]  # fmt: skip
    backward(random, random.choice(cases)())


def embedding(random: Random) -> None:
    table = variable(random, [length(random, 130_000, 2), length(random, 1024, 8)], random.choice(FLOATS), 0)
    ids = _indices(random, shape(random, 2, length(random, 1 << 17, 64)))
    ids = ids.int() if random.random() < 0.1 else ids
    backward(random, F.embedding(ids, table, padding_idx=random.choice((None, 0))))


def normalization(random: Random) -> None:
    kind, affine = random.randrange(5), random.random() < 0.85
    if kind < 2:
        x = variable(
            random, [length(random, 64), length(random, 2048), length(random, 2048, 16)], random.choice(FLOATS)
        )
        x = x if x.numel() < 1 << 27 else x[:1]
        weight, bias = (
            variable(random, x.shape[-1:], x.dtype, 0).requires_grad_(random.random() < 0.8) if affine else None
            for _ in "wb"
        )
        output = F.rms_norm(x, x.shape[-1:], weight) if kind else F.layer_norm(x, x.shape[-1:], weight, bias)
    else:
        x = (
            _pictures(random)
            if random.random() < 0.9
            else variable(random, [length(random, 4096, 2), 256], torch.float32)
        )
        dtype = x.dtype if kind == 2 or random.random() < 0.3 else torch.float32
        weight, bias = (variable(random, x.shape[1:2], dtype, 0) if affine else None for _ in "wb")
        if kind == 2:
            output = F.group_norm(x, random.choice((1, 2, 4)), weight, bias)
        else:
            mean, variance = (tensor(random, x.shape[1:2], dtype, 0) for _ in "mv")
            output = F.batch_norm(x, mean, variance, weight, bias, training=random.random() < 0.8)
    backward(random, output)


def loss(random: Random) -> None:
    x, reduction = _any(random, ranks=(2, 2, 2, 3, 4)), random.choice(("mean", "mean", "sum", "none"))
    target = tensor(random, x.shape, x.dtype, 0.15)
    labels = _indices(random, [x.shape[0], *x.shape[2:]])
    paired = (
        F.mse_loss,
        F.l1_loss,
        F.smooth_l1_loss,
        F.huber_loss,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
    )
    cases = [
        *[lambda: F.cross_entropy(x, labels, reduction=reduction, label_smoothing=random.choice((0, 0, 0.1)))] * 2,
        *[lambda: random.choice(paired)(x, target, reduction=reduction)] * 3,
        lambda: F.nll_loss(x, labels, reduction=reduction),
        lambda: F.softmax(x, random.choice((-1, 1)), dtype=random.choice((None, torch.float32))),
        lambda: F.log_softmax(x, random.choice((-1, 1)), dtype=random.choice((None, torch.float32))),
    ]
    backward(random, random.choice(cases)())


def indexing(random: Random) -> None:
    x = _any(random, 1 << 22)
    dim = random.randrange(x.dim())
    picks = _indices(random, [length(random, max(1, min(1 << 16, (1 << 23) * x.size(dim) // x.numel())))])
    key = (slice(None),) * dim + (picks,)
    picked = variable(random, [*x.shape[:dim], len(picks), *x.shape[dim + 1 :]], x.dtype)
    everywhere = _indices(random, list(picked.shape))
    cases = [
        lambda: x[key], lambda: x[key], lambda: x[(picks,) * min(2, x.dim())], lambda: x.index_select(dim, picks),
        lambda: x.gather(dim, everywhere), lambda: x.scatter(dim, everywhere, picked),
        lambda: x.scatter_add(dim, everywhere, picked), lambda: x.scatter(dim, everywhere, 1.0),
        lambda: x.index_add(dim, picks, picked), lambda: x.index_copy(dim, picks, picked),
        lambda: x.index_fill(dim, picks, 0), lambda: x.clone().__setitem__(key, picked) or x,
        lambda: x.masked_scatter(x > 0, x), lambda: x.masked_fill(x > 0, 0), lambda: torch.where(x > 0, x, 0),
        lambda: x.scatter_reduce(dim, everywhere, picked, "amax"),
    ]  # fmt: skip
    backward(random, random.choice(cases)())


def resampling(random: Random) -> None:
    x = _pictures(random)
    rank = x.dim() - 2
    smooth = {1: ["linear"], 2: ["bilinear", "bilinear", "bicubic"], 3: ["trilinear"]}[rank]
    cases = [
        lambda: getattr(F, f"max_pool{rank}d")(x, random.choice((2, 3)), 2),
        lambda: getattr(F, f"avg_pool{rank}d")(x, 2),
        lambda: getattr(F, f"adaptive_avg_pool{rank}d")(x, random.choice((1, 3, 7))),
        lambda: getattr(F, f"adaptive_max_pool{rank}d")(x, random.choice((1, 3))),
        lambda: F.interpolate(x, scale_factor=2, mode=random.choice(smooth)),
        lambda: F.interpolate(x, scale_factor=2, mode=random.choice(("nearest", "nearest-exact"))),
        lambda: F.pad(x, [1] * 2 * rank, random.choice(("reflect", "replicate"))),
        lambda: F.unfold(x, 2, stride=2) if rank == 2 else F.glu(x, 1),
    ]
    backward(random, random.choice(cases)())


def movement(random: Random) -> None:
    x = _any(random, 1 << 22)
    other, dim = variable(random, x.shape, random.choice((x.dtype, x.dtype, torch.float32))), random.randrange(x.dim())
    host = (
        torch.zeros(x.shape, dtype=other.dtype)
        if random.random() < 0.6
        else torch.zeros(x.shape[::-1]).permute(*range(x.dim())[::-1])
    )
    cases = [
        lambda: torch.cat([x, other], dim), lambda: torch.stack([x, other, x], dim), lambda: x.flip(dim),
        lambda: x.roll(1, dim), lambda: x.roll([1] * x.dim(), list(range(x.dim()))), lambda: F.dropout(x, 0.1),
        lambda: x.detach().copy_(host, random.random() < 0.5), lambda: host.copy_(x.detach(), random.random() < 0.5),
        lambda: x * other, lambda: F.gelu(x), lambda: F.relu(x), lambda: F.hardswish(x), lambda: F.relu6(x),
        lambda: F.prelu(x, variable(random, [1], x.dtype, 0)), lambda: x.tril() if x.dim() > 1 else F.logsigmoid(x),
        lambda: torch.bernoulli(x.detach()),
        lambda: torch._weight_norm(x, x.norm(dim=-1, keepdim=True), 0) if x.dim() == 2 else x,
    ]  # fmt: skip
    backward(random, random.choice(cases)())


def optimizer(random: Random) -> None:
    dtype = random.choice(FLOATS)
    weights = [variable(random, shape(random, 2, length(random, 1 << 22)), dtype, 0) for _ in range(length(random, 12))]
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    torch.nn.utils.clip_grad_norm_(weights, 1.0, random.choice((2, 2, 1, float("inf"))))
    kind = random.choice(
        (torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adafactor, torch.optim.NAdam)
    )
    kind(weights, lr=0.1, foreach=True).step()


FAMILIES = {
    family.__name__: family
    for family in (
        matmul, other_matmul, reduction, scan_and_sort, embedding, normalization, loss, indexing, resampling,
        movement, optimizer,
    )
}  # fmt: skip
