"""Jobs on the stacks that people train with: torch.compile, bitsandbytes, Liger, TRL, diffusers, torchao, DeepSpeed."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jobs import DEVICE, Job, adamw, causal_lm, from_config, main, sgd, tokens
from parts import QUIET, checkpoint, load, lora, running, texts, tokenizer
from workloads import LLAMA_1B, LLAMA_8B, Block, plain_gpt_autocast, resnet18_channels_last

SMALL = LLAMA_1B | {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
BF16 = torch.bfloat16
NF4: dict[str, Any] = {
    "load_in_4bit": True,
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "bnb_4bit_compute_dtype": BF16,
}
WORKLOADS: dict[str, Callable[[], Any]] = {}


def workload(build: Callable[[], Any]) -> Callable[[], Any]:
    WORKLOADS[build.__name__] = build
    return build


def compiled(job: Job, **options: Any) -> Job:
    job.model = torch.compile(job.model, **options)
    return job


def small_llama(batches: Any, **options: Any) -> Job:
    model = causal_lm("llama", BF16, **SMALL)
    return Job(model, adamw(model, fused=True), batches, **options)


@workload
def compiled_gpt() -> Job:
    job = plain_gpt_autocast()
    job.loss = torch.compile(job.loss)
    return job


@workload
def compiled_llama() -> Job:
    return compiled(small_llama(tokens(4, 2048)))


@workload
def compiled_blocks_checkpointed() -> Job:
    model = causal_lm("llama", BF16, **LLAMA_1B)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.model.layers:
        layer.compile()
    return Job(model, adamw(model, fused=True), tokens(1, 2048))


@workload
def compiled_varying() -> Job:
    return compiled(small_llama(tokens(2, 900, 1500, 2048, 1111), steps=5))


@workload
def compiled_half_activations() -> Job:
    import torch._functorch.config

    torch._functorch.config.activation_memory_budget = 0.5
    return compiled(small_llama(tokens(4, 2048)))


@workload
def compiled_cuda_graphs() -> Job:
    return compiled(small_llama(tokens(2, 1024), steps=5), mode="reduce-overhead")


@workload
def compiled_resnet() -> Job:
    return compiled(resnet18_channels_last())


@workload
def compiled_flex_attention() -> Job:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(
        lambda b, h, q, k: (q >= k) & (q // 2048 == k // 2048), None, None, 8192, 8192, device=DEVICE
    )
    attend = torch.compile(flex_attention)

    def loss(model: Any, batch: Any) -> torch.Tensor:
        x = model[0](batch["input_ids"])
        for layer in model[1:]:
            q, k, v = layer(x).unflatten(-1, (3, 16, 64)).permute(2, 0, 3, 1, 4)
            x = x + attend(q, k, v, block_mask=mask).transpose(1, 2).flatten(2)
        return x.float().square().mean()

    with torch.device(DEVICE):
        model = torch.nn.Sequential(
            torch.nn.Embedding(1000, 1024), *(torch.nn.Linear(1024, 3072) for _ in range(8))
        ).to(BF16)
    return Job(model, adamw(model), tokens(2, 8192), loss)


@workload
def captured_step() -> Any:
    with torch.device(DEVICE):
        model = torch.nn.Sequential(*(Block(512, 8) for _ in range(6)))
        x = torch.randn(16, 512, 512)
    optimizer = adamw(model, capturable=True)

    def step() -> None:
        model(x).square().mean().backward()
        optimizer.step()

    def run() -> None:
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):
                step()
                optimizer.zero_grad()
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph):
            step()
        for _ in range(3):
            graph.replay()

    return running(run)


@workload
def torchao_float8() -> Job:
    from torchao.float8 import convert_to_float8_training

    job = small_llama(tokens(2, 2048))
    convert_to_float8_training(job.model.model)
    for layer in job.model.model.layers:
        layer.compile()
    return job


@workload
def qlora_llama_8b() -> Job:
    import bitsandbytes
    import peft

    model = peft.get_peft_model(
        peft.prepare_model_for_kbit_training(load(checkpoint("llama", **LLAMA_8B), **NF4)), lora(16)
    )
    optimizer = bitsandbytes.optim.AdamW8bit([p for p in model.parameters() if p.requires_grad])
    return Job(model, optimizer, tokens(1, 2048), autocast=BF16, clip=1.0)


@workload
def int8_lora() -> Job:
    import peft

    model = peft.get_peft_model(
        peft.prepare_model_for_kbit_training(load(checkpoint("llama", **SMALL), load_in_8bit=True)), lora(8)
    )
    return Job(model, adamw(model), tokens(2, 1024))


@workload
def adamw_8bit() -> Job:
    import bitsandbytes

    job = small_llama(tokens(1, 512))
    job.optimizer = bitsandbytes.optim.AdamW8bit(job.model.parameters())
    return job


@workload
def liger_llama() -> Job:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return small_llama(tokens(4, 4096))


@workload
def muon_llama() -> Job:
    job = small_llama(tokens(1, 1024))
    job.optimizer = torch.optim.Muon([p for p in job.model.model.layers.parameters() if p.ndim == 2])
    return job


@workload
def trl_sft_qlora() -> Any:
    import trl

    settings = trl.SFTConfig(
        tempfile.mkdtemp(),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        optim="paged_adamw_8bit",
        **QUIET,
    )
    model = load(checkpoint("llama", **LLAMA_1B), **NF4)
    return running(
        trl.SFTTrainer(
            model,
            settings,
            train_dataset=texts(32, text=(200, 1000)),
            processing_class=tokenizer(),
            peft_config=lora(16),
        ).train
    )


@workload
def trl_dpo() -> Any:
    import trl

    settings = trl.DPOConfig(tempfile.mkdtemp(), per_device_train_batch_size=2, **QUIET)
    rows = texts(16, prompt=(50, 200), chosen=(100, 600), rejected=(100, 600))
    return running(
        trl.DPOTrainer(
            load(checkpoint("llama", **SMALL)), args=settings, train_dataset=rows, processing_class=tokenizer()
        ).train
    )


@workload
def trl_grpo() -> Any:
    import trl

    def length(completions: list[str], **_: Any) -> list[float]:
        return [float(len(text)) for text in completions]

    settings = trl.GRPOConfig(
        tempfile.mkdtemp(), per_device_train_batch_size=16, num_generations=4, max_completion_length=96, **QUIET
    )
    model = load(checkpoint("llama", **SMALL))
    return running(
        trl.GRPOTrainer(
            model, length, settings, train_dataset=texts(32, prompt=(50, 200)), processing_class=tokenizer()
        ).train
    )


@workload
def generate_llama() -> Any:
    model = causal_lm("llama", BF16, **SMALL).eval()
    prompt = tokens(32, 1024)(0)["input_ids"]
    return running(
        lambda: model.generate(
            prompt, max_new_tokens=128, min_new_tokens=128, do_sample=True, top_p=0.9, use_cache=True, pad_token_id=0
        )
    )


@workload
def diffusers_unet_lora() -> Job:
    import diffusers
    import peft

    with torch.device(DEVICE):
        model = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768).to(BF16).requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=8, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    scheduler = diffusers.DDPMScheduler()

    def loss(model: Any, _: Any) -> torch.Tensor:
        latents, text = (torch.randn(shape, device=DEVICE, dtype=BF16) for shape in ((4, 4, 64, 64), (4, 77, 768)))
        noise, times = torch.randn_like(latents), torch.randint(0, 1000, (4,), device=DEVICE)
        return F.mse_loss(model(scheduler.add_noise(latents, noise, times), times, text).sample.float(), noise.float())

    return Job(model, adamw(model), lambda _: {}, loss, clip=1.0)


@workload
def llava_small() -> Job:
    vision = {
        "model_type": "clip_vision_model",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
        "image_size": 336,
        "patch_size": 14,
    }
    model = from_config(
        "AutoModelForImageTextToText",
        "llava",
        BF16,
        vision_config=vision,
        text_config=dict(model_type="llama", **SMALL),
        image_token_index=4,
    )

    def batch(index: int) -> Any:
        ids = tokens(2, 1024)(index)["input_ids"]
        ids[:, 10:586] = 4
        return {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(2, 3, 336, 336, device=DEVICE, dtype=BF16)}

    return Job(model, adamw(model), batch)


@workload
def faster_rcnn() -> Job:
    import torchvision

    model = torchvision.models.get_model("fasterrcnn_resnet50_fpn", weights_backbone=None).to(DEVICE)

    def loss(model: Any, _: Any) -> torch.Tensor:
        target = {
            "boxes": torch.tensor([[10.0, 20, 200, 300], [150, 90, 400, 380]], device=DEVICE),
            "labels": torch.tensor([1, 2], device=DEVICE),
        }
        return sum(model([torch.rand(3, 480, 640, device=DEVICE) for _ in range(4)], [target] * 4).values())

    return Job(model, sgd(model), lambda _: {}, loss, clip=1.0)


def under_deepspeed(model: Any, batch: Any, **zero: Any) -> Any:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]

    def run() -> None:
        for index in range(3):
            engine.backward(engine(**batch(index)).loss)
            engine.step()

    return running(run)


@workload
def deepspeed_zero2() -> Any:
    return under_deepspeed(causal_lm("llama", BF16, **SMALL).train(), tokens(2, 1024), stage=2, overlap_comm=True)


@workload
def deepspeed_zero3_offload() -> Any:
    host = {"device": "cpu", "pin_memory": True}
    return under_deepspeed(
        causal_lm("llama", BF16, **SMALL).train(), tokens(2, 1024), stage=3, offload_optimizer=host, offload_param=host
    )


if __name__ == "__main__":
    main(WORKLOADS)
