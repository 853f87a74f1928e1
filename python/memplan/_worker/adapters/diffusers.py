"""diffusers: loads a model or a pipeline without its weights."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from memplan._base.patching import Function, after_import, wrap
from memplan._worker.stand_ins import weights

TESTED = "0.43"

_WEIGHT_FILES = ["*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.pth", "*.msgpack", "*.onnx", "*.onnx_data", "*.pb"]
_OFFLINE = {"local_files_only": True, "force_download": False}


class _Absent(dict[str, torch.Tensor]):
    """A checkpoint that is filled in once its model is at hand."""


def _load_without_weights(modeling: Any) -> None:
    # With no index, diffusers asks for a single file.
    def index_of_present_shards(fetch: Function, **call: Any) -> Any:
        with contextlib.suppress(OSError, ValueError):
            if (index := fetch(**call | _OFFLINE)) and index.is_file():
                place = {name: call[name] for name in ("cache_dir", "revision", "subfolder")}
                source = call["pretrained_model_name_or_path"]
                shards, _ = modeling._get_checkpoint_shard_files(source, index, local_files_only=True, **place)
                return index if weights.are_present(shards) else None
        return None

    for name in ("_fetch_index_file", "_fetch_index_file_legacy"):
        wrap(modeling, name)(index_of_present_shards)

    @wrap(modeling, "_get_model_file")
    def _(find: Function, source: Any, **call: Any) -> Any:
        with contextlib.suppress(OSError):
            if weights.are_present([file := find(source, **call | _OFFLINE)]):
                return file
        weights.note_absent(source)
        return weights.ABSENT

    @wrap(modeling, "load_state_dict")
    def _(load: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
        return _Absent() if file == weights.ABSENT else load(file, *args, **kwargs)

    @wrap(modeling.ModelMixin, "_fix_state_dict_keys_on_load")
    def _(fix: Function, model: Any, checkpoint: Any) -> Any:
        if isinstance(checkpoint, _Absent):
            checkpoint.update(weights.checkpoint_of(weights.outline(model)))
        return fix(model, checkpoint)

    load_model = modeling.ModelMixin._load_pretrained_model.__func__

    def load_quantised(cls: type, model: Any, checkpoint: Any, *args: Any, **call: Any) -> Any:
        if isinstance(checkpoint, _Absent) and getattr(call.get("hf_quantizer"), "pre_quantized", False):
            for path, layer in model.named_modules():
                parts = weights.quantised_by_bitsandbytes(layer, call["dtype"])
                checkpoint.update({f"{path}.{name}": part for name, part in parts.items()})
        return load_model(cls, model, checkpoint, *args, **call)

    modeling.ModelMixin._load_pretrained_model = classmethod(load_quantised)


def _fetch_configs_alone(pipelines: Any) -> None:
    @wrap(pipelines, "snapshot_download")
    def _(download: Function, *args: Any, ignore_patterns: list[str] | None = None, **call: Any) -> Any:
        return download(*args, ignore_patterns=[*(ignore_patterns or []), *_WEIGHT_FILES], **call)

    # A variant only names other files of weights. The pipeline would refuse one for which it finds no file.
    @wrap(pipelines, "_identify_model_variants")
    def _(identify: Function, *args: Any, **call: Any) -> Any:
        return identify(*args, **call) or ({"": call["variant"]} if call.get("variant") else {})


def skip_weights() -> None:
    after_import("diffusers.models.modeling_utils", _load_without_weights)
    after_import("diffusers.pipelines.pipeline_utils", _fetch_configs_alone)
