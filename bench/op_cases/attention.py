from __future__ import annotations

from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from op_cases.operands import FLOATS, backward, length, tensor

BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def attention_arguments(random: Random, longest: int, unusual: float) -> dict[str, Any]:
    def rarely() -> bool:
        return random.random() < unusual

    batch, heads = length(random, 16), random.choice((1, 2, 4, 8, 12, 16, 32))
    groups = random.choice([n for n in (1, 2, 4, 8) if heads % n == 0]) if random.random() < 0.3 else heads
    queries = length(random, longest, 1 if rarely() else 16)
    keys = queries if random.random() < 0.7 else length(random, longest, 1 if rarely() else 16)
    width = random.choice(
        (1, 20, 36, 136, 200, 224, 264, 512) if rarely() else (32, 40, 64, 64, 80, 96, 128, 128, 192, 256)
    )
    dtype = torch.float64 if rarely() and rarely() else random.choice(FLOATS)
    trains, token_major = random.random() < 0.8, random.random() < 0.6

    def operand(count: int, rows: int, columns: int) -> torch.Tensor:
        if token_major and not rarely():
            packed = random.choice((1, 1, 3))
            made = torch.zeros(batch, rows, packed, count, columns, dtype=dtype, device="cuda")[:, :, 0].transpose(1, 2)
        else:
            made = tensor(random, (batch, count, rows, columns), dtype, odd=unusual)
        return made.detach().requires_grad_(trains)

    mask = None
    if random.random() < 0.4:
        sizes = [random.choice((1, batch)), random.choice((1, 1, heads)), random.choice((1, queries, queries)), keys]
        mask = tensor(random, sizes[random.choice((0, 0, 0, 1, 2)) :], random.choice((torch.bool, dtype)), odd=unusual)
        mask = mask.detach().requires_grad_(mask.is_floating_point() and random.random() < 0.3)
    return {
        "query": operand(heads, queries, width),
        "key": operand(groups, keys, width),
        "value": operand(groups, keys, random.choice((64, 128)) if rarely() else width),
        "attn_mask": mask,
        "dropout_p": random.choice((0.0, 0.0, 0.1, 0.25)),
        "is_causal": mask is None and random.random() < 0.5,
        "enable_gqa": groups != heads and not rarely(),
    }


def attention(random: Random) -> None:
    arguments = attention_arguments(random, longest=4096, unusual=0.05)
    with sdpa_kernel(random.choice(BACKENDS)):
        output = F.scaled_dot_product_attention(**arguments)
    backward(random, output, odd=0.4)


def backend_choice(seed: int) -> int:
    """The backend that PyTorch picks for a seeded call, which is often an unusual one."""
    random = Random(seed)
    arguments = attention_arguments(random, longest=128, unusual=0.15)
    disabled = [name for name in ("cudnn", "flash") if random.random() < 0.3]
    torch.use_deterministic_algorithms(random.random() < 0.05)
    for name in ("cudnn", "flash"):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(name not in disabled)
    return int(torch._fused_sdp_choice(**arguments))


FAMILIES = {"attention": attention}
