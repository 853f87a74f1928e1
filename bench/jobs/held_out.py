"""Jobs that were recorded after the rules were written. `python held_out.py NAME` trains one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from jobs import DEVICE, Job, adamw, causal_lm, classify, from_config, images, main, sgd, tokens

SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6, "num_attention_heads": 16}
SMALL |= {"vocab_size": 32000, "pad_token_id": 0}


def language(
    model: Callable[[], Any], rows: int, length: int, padded: bool = False, **options: Any
) -> Callable[[], Job]:
    def build() -> Job:
        built = model()
        return Job(built, adamw(built), tokens(rows, length, padded=padded), **options)

    return build


def vision(name: str, batch: int, optimizer: Callable[[Any], Any], **options: Any) -> Callable[[], Job]:
    def build() -> Job:
        import timm

        model = timm.create_model(name).to(DEVICE)
        return Job(model, optimizer(model), images(batch, 3, 224, 224), classify, **options)

    return build


BF16 = torch.bfloat16
WORKLOADS = {
    "qwen3_bf16": language(lambda: causal_lm("qwen3", BF16, num_key_value_heads=4, **SMALL), 4, 1024, padded=True),
    "gemma2_bf16": language(lambda: causal_lm("gemma2", BF16, **SMALL), 2, 1024),
    "phi3_autocast": language(lambda: causal_lm("phi3", **SMALL), 4, 768, autocast=BF16, clip=1.0),
    "gpt_neox_fp32": language(lambda: causal_lm("gpt_neox", **SMALL), 4, 512),
    "opt_autocast": language(lambda: causal_lm("opt", layerdrop=0.0), 8, 512, autocast=BF16),
    "bart_fp32": language(
        lambda: from_config("AutoModelForSeq2SeqLM", "bart", encoder_layers=3, decoder_layers=3), 4, 384
    ),
    "deberta_autocast": language(
        lambda: from_config("AutoModelForMaskedLM", "deberta-v2", **SMALL), 8, 256, True, autocast=BF16
    ),
    "swin_tiny_autocast": vision("swin_tiny_patch4_window7_224", 48, adamw, autocast=BF16),
    "convnext_tiny_autocast": vision("convnext_tiny", 48, adamw, autocast=BF16),
    "efficientnet_b0_fp32": vision("efficientnet_b0", 48, sgd),
    "densenet121_autocast": vision("densenet121", 32, sgd, autocast=BF16),
    "vgg16_fp32": vision("vgg16_bn", 24, sgd),
}

if __name__ == "__main__":
    main(WORKLOADS)
