"""Plans written by hand, and a small model that has something of everything."""

import itertools
import random

import torch
import torch.nn.functional as F
from memplan import Plan
from memplan._executor import structure
from memplan._executor.link import Link
from torch import nn

VOCABULARY, WIDTH = 520, 128
OPS = "mm addmm bmm add mul mul_ div_ pow mean rsqrt silu gelu relu_ tanh _softmax native_layer_norm native_batch_norm cudnn_batch_norm convolution native_dropout bernoulli_ _to_copy clone embedding saved".split()  # noqa: SIM905
KEYS = [f"{op}#{number}" for op in OPS for number in range(14)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.drop = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        # Views that are offset, transposed and expanded.
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + self.drop((q @ k.transpose(1, 2)).softmax(-1)) @ v * x.mean(1, keepdim=True).expand_as(v)
        gate, up = self.up(x * x.pow(2).mean(-1, keepdim=True).add(1e-5).rsqrt()).chunk(2, -1)
        return x + self.down((F.silu(gate) * up).relu_())


class Model(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.unused = nn.Parameter(torch.ones(3))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def plan_for(model, seed=None, chunks=None, loss_rows=None, head="M.head", tokens=(), batches=(), **state):
    """`seed` draws what is recomputed and offloaded. `chunks` lists (weights, gradients, state, update) in turn."""
    rng, names = random.Random(seed), [name for name, _ in model.named_modules(prefix="M")]

    def some(keys):
        share = rng.choice((0, 0.5, 0.9, 1))
        return [key for key in keys if rng.random() < share]

    values = [key + suffix for key in KEYS for suffix in ("", "<0", "<1")]
    segments = [
        {"module": name, "recompute": some(KEYS), "offload": some(values)} for name in names if seed is not None
    ]
    parameters = [name for name, _ in model.named_parameters(prefix="M")]
    packed = [
        dict(
            zip(("weights", "gradients", "state", "update"), kind, strict=True),
            parameters=parameters[start : start + 3],
        )
        for start, kind in zip(range(0, len(parameters), 3), itertools.cycle(chunks or ()), strict=False)
    ]
    fields = dict.fromkeys(("measures", "curve", "assumptions"), ()) | {
        "format": 1, "gpu": "h100-80gb", "budget": None, "cap": None, "allocator": "", "predicted": {}, "unplanned": {}, "inputs": {},
        "models": [{"name": "M", "signature": structure.signature_of(model)}],
        "chunked_losses": [{"module": head, "rows": loss_rows}] if loss_rows else [],
        "token_chunks": [{"module": name, "rows": 7} for name in tokens],
        "micro_batches": [{"module": name, "rows": 2} for name in batches],
        "segments": segments,
        "state": {"update_in_backward": False, "fused": False, "chunk_bytes": 1 << 20, "slots": 3, "prefetch": 1, "chunks": packed} | state if chunks else None,
    }  # fmt: skip
    return Plan({key: list(value) if value == () else value for key, value in fields.items()})


def delay_copies(monkeypatch, seed=0):
    """Holds up the copy streams at random, so that a missing wait shows."""
    rng = random.Random(seed)
    for name, stream in (("send", "outward"), ("fetch", "inward")):
        original = getattr(Link, name)

        def delayed(link, *args, original=original, stream=stream, **kwargs):
            getattr(link, stream)._delay(rng.choice((0, 0, 300, 2000)))
            return original(link, *args, **kwargs)

        monkeypatch.setattr(Link, name, delayed)


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens)[:, :-1].float().reshape(-1, VOCABULARY), tokens[:, 1:].reshape(-1))


def train(
    model, optimizer, steps=3, accumulate=1, clip=None, loss=next_token_loss, autocast=None, scaler=None, first=0
):
    """The losses, and each gradient as it was made."""
    device, losses, gradients = next(model.parameters()).device, [], []
    hooks = [
        p.register_hook(lambda g, name=name: gradients.append((name, g.clone())))
        for name, p in model.named_parameters()
        if p.requires_grad
    ]
    for step in range(first, first + steps):
        torch.manual_seed(step)
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 / (1 + step)
        for _ in range(accumulate):
            with torch.autocast(device.type, autocast, enabled=autocast is not None):
                value = loss(model, torch.randint(VOCABULARY, (3, 20 + step), device=device))
            (scaler.scale(value) if scaler else value).backward()
            losses.append(value.detach())
        if clip:
            scaler and scaler.unscale_(optimizer)
            losses.append(nn.utils.clip_grad_norm_(model.parameters(), clip))
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
        optimizer.zero_grad()
    for hook in hooks:
        hook.remove()
    return {
        "losses": losses,
        "gradients": [g for _, g in sorted(gradients, key=lambda each: each[0])],
        "weights": dict(model.state_dict()),
    }


def assert_same(found, expected, tolerance=0):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False, equal_nan=True)
