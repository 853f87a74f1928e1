"""Layouts: plain values, which can be saved, read and applied."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from memplan._files import load_json, write_json
from memplan._forms import NUMBER, SIZE, require_form
from memplan._parallel.text import describe, render
from memplan.errors import BadInput

if TYPE_CHECKING:
    import torch

    from memplan._parallel.sharded import ShardedModel

Fields = dict[str, Any]
FORMAT = 1
DEGREES = ("dp", "shard", "tp", "pp")
# The styles of tensor parallelism, as transformers names them.
COLUMNS = ("colwise", "colwise_gather_output")
ROWS = ("rowwise", "rowwise_split_input")
SUMMED = "replicated_with_grad_allreduce"
_MAX_BYTES = 64 << 20
_COUNT = range(1, 1 << 40)
_HALF = ("bfloat16", "float16")
_LAYOUT = dict.fromkeys((*DEGREES, "micro_batch", "micro_batches", "accumulation"), _COUNT) | {
    "offload_state": bool,
    "output": ("whole", "split", "chunked"),
    "mixed_precision": (None, *_HALF),
    "allocator": str,
    "stages": [dict.fromkeys(("layers", "recomputed", "offloaded", "lightened", "peak_reserved", "host_bytes"), SIZE)],
    "peak_reserved": SIZE,
    "seconds_per_step": NUMBER,
    "confirmed": bool,
}
_MODEL = {
    "signature": str,
    **{name: [str] for name in ("layers", "embeddings", "last", "early", "late")},
    "head": (None, str),
    "tensor_plan": {str: (*COLUMNS, *ROWS, SUMMED)},
    "hidden": (None, {"shape": [SIZE], "dtype": ("float32", "float64", *_HALF)}),
    "layer_outputs": range(100),
}
_FORM = {
    "gpu": str,
    "gpus": _COUNT,
    "batch": _COUNT,
    "layouts": [_LAYOUT],
    "rejected": [dict.fromkeys(DEGREES, _COUNT) | {"reason": str}],
    "nearest": (None, _LAYOUT),
    "model": _MODEL,
    "assumptions": [str],
}


class Layout:
    """One way to spread a model over GPUs. Each field of docs/formats.md is an attribute."""

    dp: int
    shard: int
    tp: int
    pp: int
    peak_reserved: int
    seconds_per_step: float
    confirmed: bool

    def __init__(self, fields: Fields, anatomy: Fields) -> None:
        self._fields, self._anatomy = fields, anatomy
        vars(self).update({key: copy.deepcopy(fields[key]) for key in _LAYOUT})

    def apply(
        self, model: torch.nn.Module, *, loss: Callable[..., torch.Tensor] | None = None, device: str | None = None
    ) -> ShardedModel:
        """Call it on every rank, under torchrun. `device` is "cuda" or "cpu"; by default a GPU if there is one."""
        import torch

        from memplan._parallel.sharded import ShardedModel
        from memplan._parallel.stage import token_loss

        kind = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")).type
        return ShardedModel(self._fields, self._anatomy, model, loss or token_loss, kind)

    def __repr__(self) -> str:
        return describe(self._fields)


class Layouts(Sequence[Layout]):
    """What `memplan.parallel` returns: the layouts that fit, fastest first."""

    def __init__(self, fields: Fields) -> None:
        if not isinstance(fields, dict) or "layouts" not in fields:
            raise BadInput("it does not hold memplan's layouts")
        if fields.get("format") != FORMAT:
            raise BadInput("it has a format that this release does not know: upgrade memplan")
        require_form(fields, _FORM, "layouts")
        model = fields["model"]
        for each in fields["layouts"]:
            layers = [stage["layers"] for stage in each["stages"]]
            lacks = (each["pp"] > 1 and not model["hidden"]) or (each["output"] != "whole" and not model["head"])
            if len(layers) != each["pp"] or sum(layers) != len(model["layers"]) or lacks:
                raise BadInput("a layout's stages do not match its model")
        self._fields = copy.deepcopy(fields)
        self._layouts = [Layout(each, self._fields["model"]) for each in self._fields["layouts"]]

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Layouts:
        return load_json(Path(path), _MAX_BYTES, Layouts)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_json(Path(path), self._fields)

    def to_dict(self) -> Fields:
        return copy.deepcopy(self._fields)

    @overload
    def __getitem__(self, index: int) -> Layout: ...
    @overload
    def __getitem__(self, index: slice) -> list[Layout]: ...
    def __getitem__(self, index: int | slice) -> Layout | list[Layout]:
        return self._layouts[index]

    def __len__(self) -> int:
        return len(self._layouts)

    def __repr__(self) -> str:
        return render(self._fields)
