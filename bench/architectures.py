"""Estimates the default config of every language model in transformers: python bench/architectures.py [TYPE...]

Each is tried with six layers in bf16 and, if that fails, whole in fp32.
"""

from __future__ import annotations

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import memplan
from memplan._tracing.configs import read_config, trace_config
from memplan._tracing.settings import parse_settings
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

KINDS = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }
)


def cut_down(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for part in (config, config.get("text_config") or {}):
        layers = part.get("num_hidden_layers")
        if isinstance(layers, int) and layers > 6:
            lists = {key: value[:6] for key, value in part.items() if isinstance(value, list) and len(value) == layers}
            part.update(lists, num_hidden_layers=6)
    return config


def attempt(kind: str, file: Path) -> str:
    try:
        default = json.loads(CONFIG_MAPPING[kind]().to_json_string())
    except Exception as error:
        return f"has no default config: {error!r:.100}"
    for config, dtype in ((cut_down(default), "bf16"), (default, "fp32")):
        file.write_text(json.dumps(config))
        try:
            trace_config(read_config(str(file), dtype=dtype), parse_settings("h100", None, "", 2), 2, 128)
            return "runs"
        except memplan.MemplanError as error:
            problem = str(error).splitlines()[0]
    return f"refused: {problem:.200}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for each in sys.argv[1:] or KINDS:
            print(f"{each}: {attempt(each, Path(folder, 'config.json'))}", flush=True)
