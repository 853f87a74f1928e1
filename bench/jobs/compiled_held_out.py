"""More jobs that compile or capture graphs. They were recorded after the compiler's adapter was written."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jobs import DEVICE, Job, adamw, causal_lm, classify, from_config, images, main, tokens
from parts import QUIET, running
from workloads import Block

BF16 = torch.bfloat16
SIZES = {
    "vocab_size": 48000,
    "hidden_size": 1280,
    "intermediate_size": 3584,
    "num_hidden_layers": 2,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
}
WORKLOADS: dict[str, Callable[[], Any]] = {}


def workload(build: Callable[[], Any]) -> Callable[[], Any]:
    WORKLOADS[build.__name__] = build
    return build


def blocks(count: int, width: int = 768) -> torch.nn.Sequential:
    with torch.device(DEVICE):
        return torch.nn.Sequential(*(Block(width, 12) for _ in range(count)))


def regression(model: torch.nn.Module, *shape: int, **options: Any) -> Job:
    return Job(
        model,
        adamw(model),
        lambda _: {"x": torch.randn(shape, device=DEVICE)},
        lambda model, batch: model(batch["x"]).float().square().mean(),
        **options,
    )


def join_as_rank(world_size: int) -> None:
    """Rank 0, over PyTorch's fake process group."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world_size))
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)


@workload
def gpt2_odd_vocabulary() -> Job:
    model = causal_lm("gpt2", n_layer=2)
    return Job(torch.compile(model), adamw(model, fused=True), tokens(8, 512), autocast=BF16)


@workload
def qwen3_dynamic() -> Job:
    model = causal_lm("qwen3", BF16, **SIZES)
    return Job(torch.compile(model, dynamic=True), adamw(model), tokens(3, 700, 1300, 1000, padded=True))


@workload
def bert_under_trainer() -> Any:
    import transformers

    model = from_config("AutoModelForMaskedLM", "bert", num_hidden_layers=2, vocab_size=30528)
    settings = transformers.TrainingArguments(
        tempfile.mkdtemp(), per_device_train_batch_size=32, bf16=True, torch_compile=True, **QUIET
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(5, 1000, (96, 256))]
    return running(transformers.Trainer(model, settings, train_dataset=rows).train)


@workload
def vit_blocks() -> Job:
    import timm

    model = timm.create_model("vit_base_patch16_224", depth=6).to(DEVICE)
    for block in model.blocks:
        block.compile()
    return Job(
        model, adamw(model), images(64, 3, 224, 224), classify, autocast=torch.float16, scaler=torch.GradScaler()
    )


@workload
def breaks_and_checkpoints() -> Job:
    from torch.utils.checkpoint import checkpoint

    @torch.compile
    def loss(model: Any, batch: Any) -> torch.Tensor:
        x = checkpoint(model[0], batch["x"], use_reentrant=False)
        if x.isnan().any():
            x = x.nan_to_num()
        return F.softplus(model[1](x)).float().mean()

    job = regression(blocks(2), 16, 1024, 768, autocast=BF16)
    job.loss = loss
    return job


@workload
def compiled_optimizer() -> Job:
    job = regression(blocks(1, 3072), 2, 256, 3072)
    job.optimizer.step = torch.compile(job.optimizer.step)
    return job


@workload
def torchao_adamw_8bit() -> Job:
    from torchao.optim import AdamW8bit

    with torch.device(DEVICE):
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(6)))
    job = regression(model, 512, 4096)
    job.optimizer = AdamW8bit(model.parameters())
    return job


@workload
def graph_trees_two_shapes() -> Job:
    job = regression(torch.compile(blocks(2), mode="reduce-overhead", dynamic=False), 0, autocast=BF16, steps=8)
    job.batch = lambda index: {"x": torch.randn(16, 512 << index // 4, 768, device=DEVICE)}
    return job


@workload
def graphed_callables() -> Job:
    model = blocks(4)
    torch.cuda.make_graphed_callables(model, (torch.randn(8, 512, 768, device=DEVICE),))
    return regression(model, 8, 512, 768)


@workload
def max_autotune() -> Job:
    with torch.device(DEVICE):
        model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 2048))
    return regression(torch.compile(model, mode="max-autotune-no-cudagraphs"), 32768, 2048, autocast=BF16)


@workload
def ddp_of_4() -> Job:
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    join_as_rank(4)
    model = torch.nn.parallel.DistributedDataParallel(blocks(2))
    # The fake group's all-reduce does not return the bucket, which DDP needs. A real one works in place too.
    model.register_comm_hook(None, noop_hook)
    return regression(torch.compile(model), 16, 1024, 768, autocast=BF16)


@workload
def fsdp_of_8() -> Job:
    from torch.distributed.fsdp import fully_shard

    join_as_rank(8)
    model = causal_lm("mistral", BF16, **SIZES | {"num_hidden_layers": 6})
    for layer in model.model.layers:
        layer.compile()
        fully_shard(layer)
    fully_shard(model)
    return Job(model, adamw(model), tokens(2, 2048))


if __name__ == "__main__":
    main(WORKLOADS)
