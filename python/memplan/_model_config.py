"""From a Hugging Face config and the user's flags to a training job. No weight is read."""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from memplan._files import printable, read_json
from memplan._settings import Settings
from memplan._trace_script import Traced
from memplan._warm_worker import trace_warm
from memplan.errors import BadInput, ScriptFailed, Unsupported

Fields = dict[str, Any]
_MAX_CONFIG_BYTES = 16 << 20
_MOST_LAYERS = 4096
_LAYER_COUNT = re.compile(r"(n|num|encoder|decoder)_(hidden_|encoder_|decoder_)?layers?")
_HUB_NAME = re.compile(r"[\w][\w.-]*(/[\w.-]+)?")
_DTYPES = {"float32": ("fp32", "f32", "float"), "bfloat16": ("bf16",), "float16": ("fp16", "f16", "half")}
_POSITIONS = ("max_position_embeddings", "n_positions")
OPTIMIZERS = ("adamw", "adamw-fused", "adam", "sgd", "sgd-momentum", "adafactor")


def parse_count(text: str | int, what: str) -> int:
    """`4k` is 4096."""
    match = re.fullmatch(r"([0-9]{1,9}) ?([km]?)", str(text).strip().lower())
    if not match or not int(match[1]):
        raise BadInput(f"{what} is {text!r}: give a whole number above 0, such as 8 or 4k")
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]


def parse_dtype(text: object) -> str:
    name = str(text).lower().removeprefix("torch.")
    for dtype, others in _DTYPES.items():
        if name == dtype or name in others:
            return dtype
    raise BadInput(f"the dtype {text!r} is not one to train in: choose fp32, bf16 or fp16 with --dtype")


def check_optimizer(name: str) -> None:
    if name not in OPTIMIZERS:
        raise BadInput(f"the optimizer is {name!r}: choose one of {', '.join(OPTIMIZERS)}")


def _object_in(path: Path) -> Fields:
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


def _read(source: str) -> tuple[Path, Fields, Fields | None]:
    """The config's file and fields, and those of an adapter on top of it."""
    path = _locate(source)
    config, adapter = _object_in(path), None
    if "peft_type" in config:
        adapter, beside = config, path.with_name("config.json")
        base = adapter.get("base_model_name_or_path")
        if not beside.is_file() and not isinstance(base, str):
            raise BadInput(f"{path} names no base model, and has no config.json beside it")
        config = _object_in(path := beside if beside.is_file() else _locate(str(base)))
    if not isinstance(config.get("model_type"), str):
        raise BadInput(f"{path} has no model_type, so it is not a transformers config")
    if config.get("quantization_config"):
        raise Unsupported(f"{path} is quantised, which is not modelled: use the config of the unquantised model")
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key, value in part.items():
            if _LAYER_COUNT.fullmatch(key) and isinstance(value, int | float) and value > _MOST_LAYERS:
                raise BadInput(f"{path} has {value} for {key}, and the limit is {_MOST_LAYERS} layers")
    return path, config, adapter


@dataclasses.dataclass(frozen=True)
class ConfigJob:
    """What _worker/config_training.py runs."""

    config: Fields
    folder: str
    adapter: Fields | None
    dtype: str
    mixed_precision: str | None
    optimizer: str
    accumulation: int
    attention: str | None
    checkpointing: bool
    remote_code: bool
    assumptions: list[str]

    @staticmethod
    def read(
        source: str,
        dtype: str | None,
        mixed_precision: str | None,
        optimizer: str,
        accumulation: int,
        attention: str | None,
        checkpointing: bool,
        lora: int | None,
        remote_code: bool,
    ) -> ConfigJob:
        check_optimizer(optimizer)
        if attention not in (None, "sdpa", "eager"):
            raise BadInput(f"attention is {attention!r}: choose sdpa or eager")
        path, config, adapter = _read(source)
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
        written = next(
            filter(None, (part.get(key) for part in (config, text) for key in ("dtype", "torch_dtype"))), None
        )
        chosen = parse_dtype(dtype or written or "float32")
        origin = (
            "--dtype"
            if dtype
            else "the config"
            if written
            else "the default, since neither the config nor --dtype gives one"
        )
        notes = [
            f"The weights are {chosen}, from {origin}.",
            f"The optimizer is {optimizer}; every row is of full length.",
        ]
        if adapter:
            notes.append(f"The adapter is the file's{', with the rank from --lora' if lora else ''}.")
        elif lora:
            adapter = {"peft_type": "LORA", "target_modules": "all-linear"}
            notes.append("LoRA is on every linear layer but the output's.")
        if adapter and lora:
            adapter |= {"r": parse_count(lora, "--lora")}
        mixed = parse_dtype(mixed_precision) if mixed_precision else None
        steps = parse_count(accumulation, "--accumulation")
        return ConfigJob(
            config,
            str(path.parent),
            adapter,
            chosen,
            mixed,
            optimizer,
            steps,
            attention,
            checkpointing,
            remote_code,
            notes,
        )

    @property
    def positions(self) -> int | None:
        text = self.config.get("text_config")
        found = [part.get(key) for part in (self.config, text) if isinstance(part, dict) for key in _POSITIONS]
        return next((each for each in found if type(each) is int and each > 0), None)

    def run(self, settings: Settings, **details: Any) -> Traced:
        kind = re.sub(r"\W", "_", self.config["model_type"])
        modules = [f"transformers.models.{kind}.modeling_{kind}", *(["peft"] if self.adapter else [])]
        try:
            traced = trace_warm(
                settings, modules=modules + details.pop("modules", []), quiet=True, endless=True, **details
            )
        except ScriptFailed as error:
            raise ScriptFailed(str(error).replace("the script", f"this {kind} config's model", 1)) from None
        traced.trace.assumptions = [*self.assumptions, *traced.trace.assumptions]
        return traced

    def trace(self, settings: Settings, batch: int, length: int, **details: Any) -> Traced:
        script = Path(__file__).with_name("_worker") / "config_training.py"
        argv = [str(script), json.dumps(dataclasses.asdict(self)), str(batch), str(length)]
        return self.run(settings, argv=argv, **details)
