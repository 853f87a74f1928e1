"""Builds what a ConfigJob describes, on the virtual device."""

from __future__ import annotations

import importlib
import inspect
import json
import tempfile
from typing import Any

import torch

from memplan import _tracer
from memplan.errors import BadInput, Unsupported

_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM", "ForSequenceClassification")
_AUTO_CLASSES = ("AutoModelForSeq2SeqLM", "AutoModelForMaskedLM", "AutoModelForCausalLM", "AutoModelForImageTextToText")


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Unsupported(f"this needs {name}: pip install {name}") from None


def _configure(transformers: Any, job: dict[str, Any]) -> Any:
    kind = job["config"]["model_type"]
    if kind in transformers.CONFIG_MAPPING:
        # Only from a file does transformers decode its own spelling of infinity.
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(job["config"], file)
            file.flush()
            try:
                config = transformers.CONFIG_MAPPING[kind].from_json_file(file.name)
            except Exception as error:
                raise BadInput(f"transformers rejects this {kind} config: {' '.join(str(error).split())}") from None
    elif job["remote_code"]:
        config = transformers.AutoConfig.from_pretrained(job["folder"], trust_remote_code=True)
    else:
        raise Unsupported(
            f"transformers does not know {kind!r}: upgrade it, or pass --trust-remote-code to run the model's own code"
        )
    for part in (config, config.get_text_config()):
        part.use_cache = False
    # A tokenizer often supplies these, and their values take no memory.
    for name in ("decoder_start_token_id", "pad_token_id"):
        needed = config.is_encoder_decoder or "Classification" in "".join(config.architectures or ())
        if needed and getattr(config, name, None) is None:
            setattr(config, name, 0)
    return config


def _build(transformers: Any, config: Any, job: dict[str, Any]) -> Any:
    options = {"dtype": getattr(torch, job["dtype"]), "attn_implementation": job["attention"]}
    if config.model_type not in transformers.CONFIG_MAPPING:
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True, **options)
    for name in config.architectures or ():
        if name.endswith(_HEADS) and hasattr(transformers, name):
            return getattr(transformers, name)._from_config(config, **options)
    for auto in (getattr(transformers, name) for name in _AUTO_CLASSES):
        if type(config) in auto._model_mapping:
            return auto.from_config(config, **options)
    raise Unsupported(f"{config.model_type} is not a language model: write a training script, and use `memplan trace`")


def build_optimizer(name: str, parameters: list[Any]) -> torch.optim.Optimizer:
    if name.startswith("sgd"):
        return torch.optim.SGD(parameters, momentum=0.9 if name == "sgd-momentum" else 0)
    if name == "adafactor":
        return torch.optim.Adafactor(parameters)
    return (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(parameters, fused=name == "adamw-fused" or None)


def build_model(job: dict[str, Any], length: int, device: str = "cuda") -> Any:
    transformers = _library("transformers")
    config = _configure(transformers, job)
    with torch.device(device):
        model = _build(transformers, config, job).to(device)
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
    if job["checkpointing"]:
        if not model.supports_gradient_checkpointing:
            raise BadInput(f"{kind} has no gradient checkpointing: leave out --checkpointing")
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job["adapter"]:
        peft = _library("peft")
        model = peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**job["adapter"] | {"inference_mode": False}))
    model.train()
    return model


def draw_batch(model: Any, rows: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens, and labels."""
    tokens = torch.randint(5, max(6, min(1000, model.config.get_text_config().vocab_size)), (rows, length)).cuda()
    plain = model.get_base_model() if hasattr(model, "get_base_model") else model
    return tokens, tokens[:, 0] * 0 if type(plain).__name__.endswith("Classification") else tokens
