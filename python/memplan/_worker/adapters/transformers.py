"""transformers: builds the model that a config describes, and a batch for it."""

from __future__ import annotations

import inspect
import json
import tempfile
from typing import Any

import torch

from memplan._base.errors import BadInput, Unsupported
from memplan._formats.job import ConfigModel
from memplan._native import _tracer
from memplan._worker.adapters import require
from memplan._worker.adapters.peft import adapt

_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM", "ForSequenceClassification")
_AUTO_CLASSES = ("AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModelForImageTextToText")


def _configure(transformers: Any, asked: ConfigModel) -> Any:
    kind = asked.config["model_type"]
    if kind in transformers.CONFIG_MAPPING:
        # transformers saves infinity as {"__float__": "Infinity"}, and decodes that only when it reads a file.
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(asked.config, file)
            file.flush()
            try:
                config = transformers.CONFIG_MAPPING[kind].from_json_file(file.name)
            except Exception as error:
                raise BadInput(f"transformers rejects this {kind} config: {' '.join(str(error).split())}") from None
    elif asked.remote_code:
        config = transformers.AutoConfig.from_pretrained(asked.folder, trust_remote_code=True)
    else:
        raise Unsupported(
            f"transformers does not know {kind!r}: upgrade it, or pass --trust-remote-code to run the model's own code"
        )
    for part in (config, config.get_text_config()):
        part.use_cache = False
    # These ids usually come from the tokenizer. Any value will do, since it does not change the memory.
    for name in ("decoder_start_token_id", "pad_token_id"):
        needed = config.is_encoder_decoder or "Classification" in "".join(config.architectures or ())
        if needed and getattr(config, name, None) is None:
            setattr(config, name, 0)
    return config


def _build(transformers: Any, config: Any, asked: ConfigModel) -> Any:
    options = {"dtype": getattr(torch, asked.dtype), "attn_implementation": asked.attention}
    if config.model_type not in transformers.CONFIG_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True, **options)
    for name in config.architectures or ():
        if name.endswith(_HEADS) and hasattr(transformers, name):
            return getattr(transformers, name)._from_config(config, **options)
    for auto in (getattr(transformers, name) for name in _AUTO_CLASSES):
        if type(config) in auto._model_mapping:
            return auto.from_config(config, **options)
    raise Unsupported(f"{config.model_type} is not a language model: write a training script, and use `memplan trace`")


def build_model(asked: ConfigModel, length: int, device: str = "cuda") -> Any:
    transformers = require("transformers")
    config = _configure(transformers, asked)
    with torch.device(device):
        model = _build(transformers, config, asked).to(device)
    kind, text = type(model).__name__, config.get_text_config()
    if not {"input_ids", "labels"} <= inspect.signature(model.forward).parameters.keys():
        raise Unsupported(f"{kind} does not train on tokens alone: write a training script, and use `memplan trace`")
    _tracer.assume(
        f"The model is transformers {transformers.__version__}'s {kind}, with {config._attn_implementation} attention."
    )
    if config.is_encoder_decoder or text is not config:
        _tracer.assume(
            "The decoder's rows are as long as the encoder's."
            if config.is_encoder_decoder
            else "The batch has text alone."
        )
    if length > (getattr(text, "max_position_embeddings", None) or length):
        _tracer.assume(f"The sequences are longer than the config's {text.max_position_embeddings} positions.")
    if asked.checkpointing:
        if not model.supports_gradient_checkpointing:
            raise BadInput(f"{kind} has no gradient checkpointing: leave out --checkpointing")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if asked.peft_config:
        model = adapt(model, asked.peft_config)
    model.train()
    return model


def draw_batch(model: Any, rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns tokens and their labels."""
    tokens = torch.randint(5, max(6, min(1000, model.config.get_text_config().vocab_size)), (rows, length)).cuda()
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    return tokens, tokens[:, 0] * 0 if type(plain).__name__.endswith("Classification") else tokens
