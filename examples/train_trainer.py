"""Fine-tunes a language model with transformers' Trainer: python examples/train_trainer.py MODEL"""

import sys

import torch
import transformers

# Under ZeRO-3 the arguments come first, so that the model is split while it is loaded.
arguments = transformers.TrainingArguments(
    "output", per_device_train_batch_size=1, gradient_checkpointing=True, bf16=True, max_steps=3, save_strategy="no"
)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], use_cache=False)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (64, 4096))]
transformers.Trainer(model, arguments, train_dataset=rows).train()
