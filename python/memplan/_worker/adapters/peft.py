"""PEFT: puts LoRA and the like on a config's model."""

from __future__ import annotations

from typing import Any

from memplan._formats.codec import JsonObject
from memplan._worker.adapters import require


def adapt(model: Any, peft_config: JsonObject) -> Any:
    peft = require("peft")
    # A saved config is usually marked for inference, which would freeze the new weights too.
    return peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**peft_config | {"inference_mode": False}))
