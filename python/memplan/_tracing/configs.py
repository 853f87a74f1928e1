"""Reads a transformers config and the user's flags, and traces the model that they describe. No weight is read."""

from __future__ import annotations

import re
from pathlib import Path
from typing import cast, get_args

from memplan._base.errors import BadInput, Unsupported
from memplan._base.files import read_json
from memplan._base.sizes import parse_count
from memplan._base.text import printable
from memplan._formats.codec import JsonObject
from memplan._formats.job import ConfigModel, ConfigProgram, Dtype, Quantization, Settings
from memplan._reports.report import Report
from memplan._tracing.outcomes import bound_outcomes
from memplan._tracing.traced import Traced
from memplan._tracing.warm import WarmTracer

_MAX_CONFIG_BYTES = 16 << 20
_MOST_LAYERS = 4096
_MOST_IMAGES = 1024
_DEFAULT_RANK = 16
_LAYER_COUNT = re.compile(r"(n|num|encoder|decoder)_(hidden_|encoder_|decoder_)?layers?")
_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w.-]+)?")
_DTYPES: dict[Dtype, tuple[str, ...]] = {
    "float32": ("fp32", "f32", "float"),
    "bfloat16": ("bf16",),
    "float16": ("fp16", "f16", "half"),
}
_POSITIONS = ("max_position_embeddings", "n_positions")
OPTIMIZERS = ("adamw", "adamw-fused", "adam", "sgd", "sgd-momentum", "adafactor", "adamw-8bit", "paged-adamw-8bit")
ATTENTIONS = ("sdpa", "eager", "flash_attention_2", "flash_attention_3")


def parse_dtype(text: object) -> Dtype:
    name = str(text).lower().removeprefix("torch.")
    for dtype, others in _DTYPES.items():
        if name == dtype or name in others:
            return dtype
    raise BadInput(f"the dtype {text!r} is not one to train in: choose fp32, bf16 or fp16 with --dtype")


def check_optimizer(name: str) -> None:
    if name not in OPTIMIZERS:
        raise BadInput(f"the optimizer is {name!r}: choose one of {', '.join(OPTIMIZERS)}")


def _object_in(path: Path) -> JsonObject:
    fields = read_json(path, _MAX_CONFIG_BYTES)
    if not isinstance(fields, dict):
        raise BadInput(f"{path} does not hold a JSON object")
    return fields


def _download(name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise Unsupported("a hub name needs transformers: pip install transformers") from None
    problem = ""
    for file in ("config.json", "adapter_config.json"):
        try:
            return Path(huggingface_hub.hf_hub_download(name, file))
        except Exception as error:
            problem = problem or str(error).partition("\n")[0]
    raise BadInput(f"{name} is no file or folder, and the hub gave no config for it: {printable(problem)}")


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        for name in ("adapter_config.json", "config.json"):
            if (path / name).is_file():
                return path / name
        raise BadInput(f"{path} has neither config.json nor adapter_config.json")
    is_hub_name = not path.exists() and path.suffix != ".json" and _HUB_NAME.fullmatch(source)
    return _download(source) if is_hub_name else path


def _read(source: str) -> tuple[Path, JsonObject, JsonObject | None]:
    """Returns the model config's path and contents, and the contents of PEFT's config if `source` is one."""
    path = _locate(source)
    config, peft_config = _object_in(path), None
    if "peft_type" in config:
        peft_config, beside = config, path.with_name("config.json")
        base = peft_config.get("base_model_name_or_path")
        if not beside.is_file() and not isinstance(base, str):
            raise BadInput(f"{path} names no base model, and has no config.json beside it")
        config = _object_in(path := beside if beside.is_file() else _locate(str(base)))
    if not isinstance(config.get("model_type"), str):
        raise BadInput(f"{path} has no model_type, so it is not a transformers config")
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key, value in part.items():
            if _LAYER_COUNT.fullmatch(key) and isinstance(value, int | float) and value > _MOST_LAYERS:
                raise BadInput(f"{path} has {value} for {key}, and the limit is {_MOST_LAYERS} layers")
    return path, config, peft_config


def _choose_dtype(given: str | None, config: JsonObject) -> tuple[Dtype, str]:
    """Returns the weights' dtype, and where it came from."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    written = next(filter(None, (part.get(key) for part in (config, text) for key in ("dtype", "torch_dtype"))), None)
    if given or written:
        return parse_dtype(given or written), "--dtype" if given else "the config"
    return "float32", "the default, since neither the config nor --dtype gives one"


def _choose_quantization(given: str | None, config: JsonObject, notes: list[str]) -> Quantization | None:
    written = config.get("quantization_config")
    if written and not isinstance(written, dict):
        raise BadInput("the config's quantization_config is not an object")
    if given is None:
        notes += ["The linear layers are quantised as the config says."] * bool(written)
        return None
    if (name := given.lower()) not in get_args(Quantization):
        raise BadInput(f"--quantize is {given!r}: choose one of {', '.join(get_args(Quantization))}")
    how = "" if name == "int8" else ", with their scales quantised too"
    over = ", whatever the config says" * bool(written)
    notes.append(f"bitsandbytes quantises the linear layers to {name} as they are loaded{how}{over}.")
    config.pop("quantization_config", None)
    return cast(Quantization, name)


def read_config(
    source: str,
    *,
    dtype: str | None = None,
    mixed_precision: str | None = None,
    optimizer: str = "adamw",
    accumulation: int = 1,
    attention: str | None = None,
    checkpointing: bool = False,
    lora: int | None = None,
    remote_code: bool = False,
    quantize: str | None = None,
    liger: bool = False,
    compiled: bool = False,
    images: int = 0,
) -> ConfigModel:
    """`source` is a file, a folder or a hub name. The other arguments are the options of `memplan estimate`."""
    check_optimizer(optimizer)
    if attention not in (None, *ATTENTIONS):
        raise BadInput(f"attention is {attention!r}: choose one of {', '.join(ATTENTIONS)}")
    if not 0 <= images <= _MOST_IMAGES:
        raise BadInput(f"--images is {images}: give a number from 0 to {_MOST_IMAGES}")
    path, config, peft_config = _read(source)
    chosen, origin = _choose_dtype(dtype, config)
    notes = [
        f"The weights are {chosen}, from {origin}.",
        f"The optimizer is {optimizer}; every row is of full length.",
    ]
    quantization = _choose_quantization(quantize, config, notes)
    if (quantization or config.get("quantization_config")) and not (peft_config or lora):
        peft_config = {"peft_type": "LORA", "target_modules": "all-linear", "r": _DEFAULT_RANK}
        notes.append(f"Quantised weights are frozen, so LoRA of rank {_DEFAULT_RANK} is trained; --lora sets the rank.")
    elif peft_config:
        notes.append(f"The adapter is the file's{', with the rank from --lora' if lora else ''}.")
    elif lora:
        peft_config = {"peft_type": "LORA", "target_modules": "all-linear"}
        notes.append("LoRA is on every linear layer but the output's.")
    if peft_config and lora:
        peft_config |= {"r": parse_count(lora, "--lora")}
    return ConfigModel(
        config=config,
        folder=str(path.parent),
        peft_config=peft_config,
        dtype=chosen,
        mixed_precision=parse_dtype(mixed_precision) if mixed_precision else None,
        optimizer=optimizer,
        accumulation=parse_count(accumulation, "--accumulation"),
        attention=attention,
        checkpointing=checkpointing,
        remote_code=remote_code,
        quantize=quantization,
        liger=liger,
        compiled=compiled,
        images=images,
        assumptions=notes,
    )


def positions_of(model: ConfigModel) -> int | None:
    """The longest sequence that the config allows, if it says."""
    parts = model.config, model.config.get("text_config")
    found = [part.get(key) for part in parts if isinstance(part, dict) for key in _POSITIONS]
    return next((each for each in found if type(each) is int and each > 0), None)


def tracer_for(model: ConfigModel, settings: Settings) -> WarmTracer:
    kind = re.sub(r"\W", "_", model.config["model_type"])
    modules = [f"transformers.models.{kind}.modeling_{kind}", *(["peft"] if model.peft_config else [])]
    return WarmTracer(settings, modules, subject=f"this {kind} config's model", assumptions=model.assumptions)


def trace_config(model: ConfigModel, settings: Settings, batch: int, length: int) -> Traced:
    return tracer_for(model, settings).trace(ConfigProgram(model, batch, length))


def report_config(model: ConfigModel, settings: Settings, batch: int, length: int) -> Report:
    return bound_outcomes(lambda each: trace_config(model, each, batch, length).report(each), settings)
