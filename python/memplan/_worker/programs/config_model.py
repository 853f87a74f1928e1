"""Builds the transformers model that a config describes, and a batch for it."""

from __future__ import annotations

import inspect
import json
import tempfile
from typing import Any

import torch

from memplan._base.errors import BadInput, Unsupported
from memplan._formats.job import ConfigModel
from memplan._native import _tracer
from memplan._worker.adapters import liger_kernel, require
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


def _model_class(transformers: Any, config: Any) -> Any:
    if config.model_type not in transformers.CONFIG_MAPPING:
        return transformers.AutoModelForCausalLM
    for name in config.architectures or ():
        if name.endswith(_HEADS) and hasattr(transformers, name):
            return getattr(transformers, name)
    for auto in (getattr(transformers, name) for name in _AUTO_CLASSES):
        if type(config) in auto._model_mapping:
            return auto
    raise Unsupported(f"{config.model_type} is not a language model: write a training script, and use `memplan trace`")


def _load_quantised(transformers: Any, kind: Any, config: Any, asked: ConfigModel, options: dict[str, Any]) -> Any:
    """Through from_pretrained, since loading is often the peak. The folder is empty, so no weight is read."""
    if asked.quantize:
        require("bitsandbytes")
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=asked.quantize == "int8",
            load_in_4bit=asked.quantize != "int8",
            bnb_4bit_quant_type="fp4" if asked.quantize == "fp4" else "nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
            # FSDP splits only floats. The weights take as many bytes either way.
            bnb_4bit_quant_storage=options["dtype"],
        )
    options["generation_config"] = transformers.GenerationConfig()
    with tempfile.TemporaryDirectory() as empty:
        source = asked.folder if "trust_remote_code" in options else empty
        try:
            model = kind.from_pretrained(source, config=config, device_map={"": torch.cuda.current_device()}, **options)
        except (ImportError, ValueError) as error:
            raise Unsupported(
                f"transformers cannot load this quantised model: {' '.join(str(error).split())}"
            ) from None
    # transformers only warns of a method that it does not know, and loads the model unquantised.
    if not getattr(model, "is_quantized", False):
        raise Unsupported("transformers does not know this config's quant_method: use --quantize in its place")
    return model


def _build(transformers: Any, config: Any, asked: ConfigModel, device: str | None) -> Any:
    kind = _model_class(transformers, config)
    options = {"dtype": getattr(torch, asked.dtype), "attn_implementation": asked.attention}
    if config.model_type not in transformers.CONFIG_MAPPING:
        options["trust_remote_code"] = True
    if asked.is_quantised:
        return _load_quantised(transformers, kind, config, asked, options)
    make = kind.from_config if hasattr(kind, "from_config") else kind._from_config
    if device is None:
        return make(config, **options)
    with torch.device(device):
        return make(config, **options).to(device)


def build_model(asked: ConfigModel, length: int, device: str | None = "cuda") -> Any:
    transformers = require("transformers")
    config = _configure(transformers, asked)
    model = _build(transformers, config, asked, device)
    kind, text, attention = type(model).__name__, config.get_text_config(), model.config._attn_implementation
    if not {"input_ids", "labels"} <= inspect.signature(model.forward).parameters.keys():
        raise Unsupported(f"{kind} does not train on tokens alone: write a training script, and use `memplan trace`")
    _tracer.assume(f"The model is transformers {transformers.__version__}'s {kind}, with {attention} attention.")
    if config.is_encoder_decoder:
        _tracer.assume("The decoder's rows are as long as the encoder's.")
    elif text is not config and not asked.images:
        _tracer.assume("The batch has text alone. With `estimate` and `max`, --images adds images to it.")
    if asked.liger:
        liger_kernel.apply_to(model)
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
