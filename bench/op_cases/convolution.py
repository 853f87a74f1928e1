"""Convolutions, drawn as networks use them: each halving of the image comes with more channels."""

from __future__ import annotations

import itertools
import math
from random import Random

import torch
import torch.nn.functional as F

from op_cases.operands import backward, length

_MAX_ELEMENTS = 1 << 27
_MAX_FLOPS = 1e12
# (outputs for each input, kernel, stride)
_GRID_LAYERS = (
    *((ratio, 1, 1) for ratio in (0.25, 0.5, 1, 2, 4)),
    (2, 1, 2),
    *((ratio, 3, 1) for ratio in (0.5, 1, 2)),
    (1, 3, 2),
    (2, 3, 2),
)


def _channels(random: Random, scale: int) -> int:
    base = random.choice((16, 24, 32, 32, 40, 48, 64, 64, 64, 64, 80, 96, 128, 128))
    return min(2560, base * max(1, scale * random.choice((1, 1, 2, 4)) // 4))


def _draw(random: Random) -> tuple[list[int], list[int], dict[str, int], bool]:
    dims = random.choice((2,) * 12 + (1, 1, 3))
    scale = random.choice((1, 2, 4, 4, 8, 8, 16, 16, 32, 32))
    side = {1: length(random, 16000, 256), 3: random.choice((32, 64, 96, 128))}.get(dims) or random.choice(
        (32, 64, 128, 224, 224, 224, 256, 256, 384, 512, length(random, 1024, 64))
    )
    batch = random.choice((1, 2, 4, 8, 16, 16, 32, 32, 64, 64, 128, 256, length(random, 256)))
    inputs = _channels(random, scale)
    outputs = random.choice(
        (inputs, inputs, inputs * 2, inputs * 4, inputs // 2, inputs // 4, _channels(random, scale))
    )
    kernel, stride, groups, dilation, transposed = (
        random.choice((1, 1, 3, 3, 3)),
        random.choice((1, 1, 1, 2)),
        1,
        1,
        False,
    )
    kind = random.random()
    if kind < 0.08:
        inputs, scale = random.choice((3, 3, 3, 1, 4)), 1
        kernel, stride = random.choice(((3, 1), (3, 2), (7, 2), (5, 1), (4, 4), (16, 16), (14, 14)))
        outputs = random.choice((16, 32, 64, 64, 96, 128) if stride < 8 else (192, 384, 768, 1024))
    elif kind < 0.11:
        outputs = random.choice((1, 2, 3, 4, 10, 21))
    elif kind < 0.21:
        groups = outputs = inputs
        kernel = random.choice((3, 3, 5, 7))
    elif kind < 0.25:
        groups, outputs, kernel = math.gcd(inputs, random.choice((2, 4, 8, 32))), inputs, 3
    elif kind < 0.31:
        transposed, (kernel, stride) = True, random.choice(((2, 2), (4, 2), (3, 2), (3, 1)))
    elif kind < 0.35:
        kernel, dilation = random.choice(((3, 2), (3, 4), (5, 1), (2, 1)))
    elif kind < 0.38:
        kernel, stride, scale = 1, 1, side
    padding = 0 if stride == kernel else dilation * (kernel - 1) // 2
    weight = [inputs, outputs] if transposed else [outputs, inputs // groups]
    options = {"stride": stride, "padding": padding, "groups": groups, "dilation": dilation}
    return [batch, inputs, *[max(1, side // scale)] * dims], [*weight, *[kernel] * dims], options, transposed


def _convolve(random: Random) -> None:
    while True:
        sizes, weight_sizes, options, transposed = _draw(random)
        dims = len(sizes) - 2
        positions = sizes[0] * math.prod(sizes[2:]) * options["stride"] ** (dims if transposed else -dims)
        largest = max(math.prod(sizes), positions * weight_sizes[transposed], math.prod(weight_sizes))
        if largest <= _MAX_ELEMENTS and 2 * positions * math.prod(weight_sizes) <= _MAX_FLOPS:
            break
    dtype = random.choice((torch.float32, torch.float32, torch.bfloat16, torch.bfloat16, torch.float16))
    last = dims > 1 and random.random() < 0.35
    layout = {2: torch.channels_last, 3: torch.channels_last_3d}[dims] if last else torch.contiguous_format
    data = torch.empty(sizes, dtype=dtype, device="cuda", memory_format=layout).requires_grad_(sizes[1] > 4)
    weight = torch.empty(weight_sizes, dtype=dtype, device="cuda", memory_format=layout).requires_grad_()
    if random.random() < 0.05:
        data = (
            torch.empty(sizes, dtype=dtype, device="cuda")
            .transpose(1, -1)
            .contiguous()
            .transpose(1, -1)
            .requires_grad_()
        )
    bias = torch.empty(weight_sizes[transposed], dtype=dtype, device="cuda").requires_grad_()
    function = getattr(F, f"conv{'_transpose' if transposed else ''}{dims}d")
    backward(random, function(data, weight, bias if random.random() < 0.3 else None, **options), odd=0.03)


def _with(random: Random, **flags: bool) -> None:
    with torch.backends.cudnn.flags(enabled=True, **flags):
        _convolve(random)


def _grid(_: Random) -> None:
    """The shapes that most networks use: channels and batches in powers of two, on the usual feature maps."""
    maps = [
        (side * scale, channels // scale)
        for side in (7, 8)
        for scale in (1, 2, 4, 8, 16, 32)
        for channels in (256, 512, 1024, 2048)
    ]
    layers = [
        (side, inputs, int(inputs * ratio), kernel, stride)
        for side, inputs in maps
        for ratio, kernel, stride in _GRID_LAYERS
        if min(inputs, inputs * ratio) >= 32 and inputs * ratio <= 2048 and side > 8 * (stride - 1)
    ]
    stems = [(3, 64, 7, 2), (3, 64, 3, 1), (3, 32, 3, 2), (3, 96, 4, 4), (3, 768, 16, 16), (64, 3, 1, 1)]
    layers += [(side, *stem) for side in (32, 224, 256) for stem in stems]
    for (side, inputs, outputs, kernel, stride), batch, dtype, layout in itertools.product(
        layers,
        (4, 8, 16, 32, 64, 128, 256),
        (torch.float32, torch.bfloat16),
        (torch.contiguous_format, torch.channels_last),
    ):
        if batch * side * side * max(inputs, outputs // stride**2) <= _MAX_ELEMENTS:
            data = torch.empty(batch, inputs, side, side, dtype=dtype, device="cuda", memory_format=layout)
            weight = torch.empty(outputs, inputs, kernel, kernel, dtype=dtype, device="cuda", memory_format=layout)
            padding = 0 if stride == kernel else kernel // 2
            output = F.conv2d(data.requires_grad_(inputs > 4), weight.requires_grad_(), None, stride, padding)
            output.backward(torch.empty_like(output))


FAMILIES = {
    "convolution_grid": _grid,
    "convolution": _convolve,
    "convolution_benchmark": lambda random: _with(random, benchmark=True),
    "convolution_deterministic": lambda random: _with(random, deterministic=True),
    "convolution_no_tf32": lambda random: _with(random, allow_tf32=False),
}
