"""More jobs on third-party stacks, with other models and options. They were recorded after the adapters were written.

Two of them load a published checkpoint. On the GPU it is really there; in a trace, its folder has only the config.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jobs import DEVICE, Job, adamw, causal_lm, main, sgd, tokens
from parts import QUIET, checkpoint, load, lora, running, texts, tokenizer

BF16 = torch.bfloat16
SIZES = {
    "vocab_size": 50000,
    "hidden_size": 1536,
    "intermediate_size": 5376,
    "num_hidden_layers": 5,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}
WORKLOADS: dict[str, Callable[[], Any]] = {}


def workload(build: Callable[[], Any]) -> Callable[[], Any]:
    WORKLOADS[build.__name__] = build
    return build


def _save_weights(folder: str) -> None:
    """Gives a folder that has only a config the checkpoint that transformers saves for it."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    quantisation = vars(config).pop("quantization_config", None)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if quantisation:
        options = {"quantization_config": transformers.BitsAndBytesConfig.from_dict(quantisation)}
        transformers.AutoModelForCausalLM.from_pretrained(folder, **options).save_pretrained(folder)


def published(kind: str, **fields: Any) -> Any:
    import transformers

    folder = tempfile.mkdtemp()
    config = transformers.AutoConfig.for_model(kind, dtype="bfloat16", use_cache=False, **fields)
    Path(folder, "config.json").write_text(config.to_json_string())
    if os.environ.get("MAKE_WEIGHTS"):
        maker = multiprocessing.get_context("spawn").Process(target=_save_weights, args=(folder,))
        maker.start()
        maker.join()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={"": 0})


@workload
def published_nf4_qwen() -> Job:
    import peft

    quantisation = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": "bfloat16",
    }
    model = peft.get_peft_model(published("qwen2", quantization_config=quantisation, **SIZES), lora(32))
    return Job(model, adamw(model), tokens(1, 384))


@workload
def published_mixtral() -> Job:
    import peft

    model = published("mixtral", num_local_experts=4, **SIZES)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    return Job(model, adamw(model), tokens(1, 512))


@workload
def fp4_phi3_paged() -> Job:
    import bitsandbytes
    import peft

    model = load(checkpoint("phi3", pad_token_id=0, **SIZES), load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), lora(64))
    optimizer = bitsandbytes.optim.PagedAdamW32bit([p for p in model.parameters() if p.requires_grad])
    return Job(model, optimizer, tokens(3, 100, 700), autocast=torch.float16, scaler=torch.GradScaler())


@workload
def int8_opt() -> Job:
    import bitsandbytes
    import peft

    folder = checkpoint("opt", hidden_size=1024, word_embed_proj_dim=1024, num_attention_heads=16, num_hidden_layers=8)
    model = peft.get_peft_model(load(folder, load_in_8bit=True), lora(16))
    optimizer = bitsandbytes.optim.Lion8bit([p for p in model.parameters() if p.requires_grad])
    return Job(model, optimizer, tokens(4, 512, padded=True), accumulate=2)


@workload
def liger_gemma2() -> Job:
    from liger_kernel.transformers import apply_liger_kernel_to_gemma2

    apply_liger_kernel_to_gemma2()
    model = causal_lm("gemma2", BF16, head_dim=128, **SIZES)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return Job(model, adamw(model), tokens(3, 2048, padded=True), clip=1.0)


@workload
def trl_sft_lora_qwen() -> Any:
    import trl

    settings = trl.SFTConfig(tempfile.mkdtemp(), per_device_train_batch_size=6, gradient_checkpointing=False, **QUIET)
    rows = texts(32, prompt=(20, 300), completion=(100, 700))
    model = load(checkpoint("qwen3", **SIZES))
    return running(
        trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer(), peft_config=lora(8)).train
    )


@workload
def trl_dpo_qlora() -> Any:
    import trl

    settings = trl.DPOConfig(tempfile.mkdtemp(), per_device_train_batch_size=3, optim="adamw_8bit", **QUIET)
    rows = texts(16, prompt=(30, 300), chosen=(50, 500), rejected=(50, 500))
    model = load(
        checkpoint("mistral", **SIZES), load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=BF16
    )
    return running(
        trl.DPOTrainer(
            model, args=settings, train_dataset=rows, processing_class=tokenizer(), peft_config=lora(16)
        ).train
    )


@workload
def beam_search_qwen() -> Any:
    model = causal_lm("qwen2", BF16, **SIZES).eval()
    prompt = tokens(8, 64)(0)["input_ids"]
    return running(
        lambda: model.generate(prompt, max_new_tokens=160, num_beams=4, use_cache=True, eos_token_id=2, pad_token_id=0)
    )


def _under_deepspeed(world_size: int, accumulation: int, zero: dict[str, Any], **settings: Any) -> Any:
    """Rank 0, over PyTorch's fake process group. That moves no data, so the weights soon turn to garbage."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world_size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    import deepspeed
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    model, batch = causal_lm("qwen2", BF16, **SIZES).train(), tokens(2, 768)
    settings |= {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": accumulation}
    settings |= {"bf16": {"enabled": True}, "zero_optimization": zero}
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=settings)[0]

    def run() -> None:
        for index in range(3 * accumulation):
            engine.backward(engine(**batch(index)).loss)
            engine.step()

    return running(run)


@workload
def deepspeed_zero1_of_4() -> Any:
    return _under_deepspeed(4, 2, {"stage": 1}, data_types={"grad_accum_dtype": "fp32"})


@workload
def deepspeed_zero3_of_8() -> Any:
    return _under_deepspeed(8, 1, {"stage": 3, "reduce_bucket_size": 2e7, "sub_group_size": 1e7}, gradient_clipping=1.0)


@workload
def diffusers_dit() -> Job:
    import diffusers

    with torch.device(DEVICE):
        model = diffusers.DiTTransformer2DModel(
            num_layers=8, num_attention_heads=12, attention_head_dim=64, sample_size=64
        )

    def loss(model: Any, _: Any) -> torch.Tensor:
        latents, classes = torch.randn(8, 4, 64, 64, device=DEVICE), torch.randint(0, 1000, (8,), device=DEVICE)
        return F.mse_loss(model(latents, classes, classes).sample.float(), latents)

    return Job(model, adamw(model), lambda _: {}, loss, autocast=BF16)


@workload
def mask_rcnn() -> Job:
    import torchvision

    model = torchvision.models.get_model("maskrcnn_resnet50_fpn", weights_backbone=None).to(DEVICE)

    def loss(model: Any, _: Any) -> torch.Tensor:
        target = {
            "boxes": torch.tensor([[30.0, 40, 250, 330], [100, 200, 450, 480], [5, 5, 60, 90]], device=DEVICE),
            "labels": torch.tensor([3, 1, 7], device=DEVICE),
            "masks": torch.ones(3, 512, 512, dtype=torch.uint8, device=DEVICE),
        }
        return sum(model([torch.rand(3, 512, 512, device=DEVICE) for _ in range(2)], [target] * 2).values())

    return Job(model, sgd(model), lambda _: {}, loss, clip=1.0)


def _sparse_table(optimizer: type[torch.optim.Optimizer]) -> Job:
    model = torch.nn.Embedding(1_000_000, 128, sparse=True, device=DEVICE)
    return Job(
        model,
        optimizer(model.parameters()),
        lambda _: {"rows": torch.randperm(1_000_000)[:400_000].view(-1, 40).to(DEVICE)},
        lambda model, batch: model(batch["rows"]).mean(1).square().mean(),
    )


@workload
def sparse_adam() -> Job:
    return _sparse_table(torch.optim.SparseAdam)


@workload
def sparse_adagrad() -> Job:
    return _sparse_table(torch.optim.Adagrad)


@workload
def torchao_float8_eager() -> Job:
    from torchao.float8 import convert_to_float8_training

    model = causal_lm("mistral", BF16, **SIZES)
    convert_to_float8_training(model.model)
    return Job(model, adamw(model, fused=True), tokens(2, 1024))


@workload
def torchao_nf4_lora() -> Job:
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

    class Adapted(torch.nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.frozen = to_nf4(torch.randn(width, width, device=DEVICE, dtype=BF16))
            self.down, self.up = (
                torch.nn.Linear(*each, device=DEVICE, dtype=BF16) for each in ((width, 8), (8, width))
            )

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return F.gelu(linear_nf4(x, self.frozen) + self.up(self.down(x)))

    model = torch.nn.Sequential(*(Adapted(4096) for _ in range(6)))
    return Job(
        model,
        adamw(model),
        lambda _: {"x": torch.randn(4096, 4096, device=DEVICE, dtype=BF16)},
        lambda model, batch: model(batch["x"]).float().square().mean(),
    )


if __name__ == "__main__":
    main(WORKLOADS)
