"""Jobs that were first timed after the planner's costs had been fitted. `python unfitted.py NAME` trains one."""

from __future__ import annotations

import torch
from held_out import BF16, SMALL, language, vision
from jobs import Job, adamw, causal_lm, from_config, main, sgd, tokens

WIDE = SMALL | {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8, "num_key_value_heads": 4}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1408, "num_key_value_heads": 4}


def mistral_lora() -> Job:
    import peft

    model = peft.get_peft_model(causal_lm("mistral", BF16, **WIDE), peft.LoraConfig(r=8, target_modules="all-linear"))
    return Job(model, adamw(model), tokens(4, 1024))


def starcoder2_varying_length() -> Job:
    model = causal_lm("starcoder2", **SMALL)
    return Job(model, adamw(model), tokens(4, 1536, 640, 2048, 896, 1280, 384), autocast=BF16, steps=6)


WORKLOADS = {
    "olmo2_bf16": language(lambda: causal_lm("olmo2", BF16, **WIDE), 4, 2048),
    "qwen3_moe_bf16": language(lambda: causal_lm("qwen3_moe", BF16, **SMALL, **EXPERTS), 4, 1024),
    "roberta_fp32": language(lambda: from_config("AutoModelForMaskedLM", "roberta"), 16, 384, padded=True),
    "bloom_autocast": language(
        lambda: causal_lm("bloom", hidden_size=1024, n_layer=8, n_head=16, vocab_size=48000), 4, 1024, autocast=BF16
    ),
    "mistral_lora": mistral_lora,
    "starcoder2_varying_length": starcoder2_varying_length,
    "resnext50_autocast": vision("resnext50_32x4d", 96, sgd, autocast=torch.float16),
    "deit_small_fp32": vision("deit_small_patch16_224", 64, adamw),
    "mobilenetv3_fp32": vision("mobilenetv3_large_100", 128, sgd),
    "mixer_autocast": vision("mixer_b16_224", 64, adamw, autocast=BF16, clip=1.0),
}

if __name__ == "__main__":
    main(WORKLOADS)
