"""PEFT: loads an adapter without its weights, and puts LoRA and the like on a config's model."""

from __future__ import annotations

import os
from typing import Any

import torch

from memplan._base.patching import Function, after_import, intercept, wrap
from memplan._formats.codec import JsonObject
from memplan._worker.adapters import require
from memplan._worker.stand_ins import weights

TESTED = "0.21"


def _load_without_weights(module: Any) -> None:
    @wrap(module.PeftModel, "load_adapter")
    def _(load: Function, model: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        folder = os.path.join(model_id, kwargs.get("subfolder") or "")
        if any(weights.are_present([os.path.join(folder, f"adapter_model.{end}")]) for end in ("safetensors", "bin")):
            return load(model, model_id, adapter_name, *args, **kwargs)

        # PEFT puts the whole file on the GPU, and then copies it into the model.
        def read_blanks(_: Function, _source: Any, device: Any = None, **__: Any) -> dict[str, torch.Tensor]:
            own = module.get_peft_model_state_dict(model, adapter_name=adapter_name, save_embedding_layers=False)
            return {name: weights.blank(each.shape, each.dtype).to(device or "cuda") for name, each in own.items()}

        weights.note_absent(model_id)
        undo = intercept(module, "load_peft_weights", read_blanks)
        try:
            return load(model, model_id, adapter_name, *args, **kwargs)
        finally:
            undo()


def skip_weights() -> None:
    after_import("peft.peft_model", _load_without_weights)


def adapt(model: Any, peft_config: JsonObject) -> Any:
    peft = require("peft")
    # A saved config is usually marked for inference, which would freeze the new weights too.
    return peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**peft_config | {"inference_mode": False}))
