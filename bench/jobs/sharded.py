"""One rank of a distributed job. Start it with torchrun, or set RANK and WORLD_SIZE and pass --fake."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

VOCABULARY, WIDTH, HEAD, LAYERS, ROWS, LENGTH = 32000, 1024, 64, 8, 8, 512
Step = Callable[[torch.Tensor], object]


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (project(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for project in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.attention, self.second_norm = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.first_norm(x))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


def build(layers: int = LAYERS, first: bool = True, last: bool = True) -> nn.Sequential:
    with torch.device("cuda"):
        return nn.Sequential(
            nn.Embedding(VOCABULARY, WIDTH) if first else nn.Identity(),
            *(Block() for _ in range(layers)),
            nn.Linear(WIDTH, VOCABULARY, bias=False) if last else nn.Identity(),
        )


def loss_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def plain_step(model: nn.Module) -> Step:
    return lambda tokens: loss_of(model(tokens), tokens).backward()


def split(model: nn.Sequential, mesh: DeviceMesh, by_sequence: bool) -> None:
    between = Shard(1) if by_sequence else Replicate()
    block = {f"attention.{name}": ColwiseParallel() for name in "qkv"} | {
        "attention.out": RowwiseParallel(output_layouts=between),
        "up": ColwiseParallel(input_layouts=between),
        "down": RowwiseParallel(output_layouts=between),
    }
    if by_sequence:
        gather = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        block |= {"first_norm": SequenceParallel(), "second_norm": SequenceParallel(), "attention": gather}
    parallelize_module(model[0], mesh, RowwiseParallel(input_layouts=Replicate(), output_layouts=between))
    for layer in list(model)[1:-1]:
        parallelize_module(layer, mesh, block)
    parallelize_module(model[-1], mesh, ColwiseParallel(input_layouts=between, output_layouts=Replicate()))


def shard(model: nn.Sequential, mesh: DeviceMesh, grouped: bool = False, **options: object) -> None:
    layers = list(model)[1:-1]
    for unit in [layers[i : i + 2] for i in range(0, len(layers), 2)] if grouped else layers:
        fully_shard(unit, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, **options)


def accumulating_step(model: nn.Module) -> Step:
    def step(tokens: torch.Tensor) -> None:
        for position, part in enumerate(tokens.chunk(2)):
            model.set_requires_gradient_sync(position == 1)
            plain_step(model)(part)

    return step


def pipeline(job: str, rank: int, world: int, infer: bool) -> tuple[nn.Module, Step]:
    first, last = rank == 0, rank == world - 1
    model = build(LAYERS // world, first, last)
    hidden, logits = (torch.empty(1, LENGTH, width, device="meta", requires_grad=True) for width in (WIDTH, VOCABULARY))
    tokens = torch.empty(1, LENGTH, dtype=torch.long, device="meta")
    shapes = {} if infer else {"input_args": tokens if first else hidden, "output_args": logits if last else hidden}
    stage = PipelineStage(model, rank, world, torch.device("cuda", torch.cuda.current_device()), **shapes)
    schedule = (ScheduleGPipe if job == "gpipe" else Schedule1F1B)(stage, ROWS, loss_fn=loss_of)
    return model, lambda tokens: schedule.step(*([tokens] if first else []), target=tokens if last else None)


def prepare(job: str, infer: bool = False) -> tuple[nn.Module, Step]:
    rank, world = dist.get_rank(), dist.get_world_size()
    if job in ("gpipe", "1f1b"):
        return pipeline(job, rank, world, infer)
    model = build()
    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    if job.startswith("ddp"):
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=job == "ddp_views")
        if dist.get_backend() == "fake":
            # That group's all-reduce does not return the bucket, which DDP needs. A real one works in place too.
            model.register_comm_hook(None, noop_hook)
    elif job in ("tp", "sp"):
        split(model, init_device_mesh("cuda", (world,)), by_sequence=job == "sp")
    elif job == "fsdp_tp":
        mesh = init_device_mesh("cuda", (world // 4, 4), mesh_dim_names=("shard", "tp"))
        split(model, mesh["tp"], by_sequence=True)
        shard(model, mesh["shard"], mp_policy=mixed)
    elif job == "hsdp":
        shard(model, init_device_mesh("cuda", (2, world // 2), mesh_dim_names=("dp", "shard")), mp_policy=mixed)
    else:
        options = {
            "fsdp": {},
            "fsdp_accumulate": {},
            "fsdp_mixed": {"mp_policy": mixed, "reshard_after_forward": False},
            "fsdp_offload": {"offload_policy": CPUOffloadPolicy()},
            "fsdp_grouped": {"grouped": True},
        }
        shard(model, init_device_mesh("cuda", (world,)), **options[job])
    return model, (accumulating_step if job == "fsdp_accumulate" else plain_step)(model)


def join(fake: bool) -> None:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if fake:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group(
            "fake", store=FakeStore(), rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"])
        )
    else:
        dist.init_process_group("nccl")


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    # A foreach kernel cannot mix DTensors with plain tensors.
    kinds = {type(parameter): None for parameter in model.parameters()}
    return torch.optim.AdamW([{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds])


def train(job: str, infer: bool = False, steps: int = 3) -> None:
    model, step = prepare(job, infer)
    optimizer = optimizer_for(model)
    for _ in range(steps):
        step(torch.randint(VOCABULARY, (ROWS, LENGTH)).cuda())
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("job")
    parser.add_argument("--fake", action="store_true", help="use PyTorch's fake process group")
    parser.add_argument("--infer", action="store_true", help="let the stages tell each other their shapes")
    arguments = parser.parse_args()
    join(arguments.fake)
    train(arguments.job, arguments.infer)
