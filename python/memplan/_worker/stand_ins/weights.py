"""Checkpoints that were never downloaded. The model says which tensors they would hold, and those take no memory."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from memplan._base.text import printable
from memplan._native import _tracer
from memplan._worker.device.serialization import LARGE_RECORD
from memplan._worker.device.tensors import zero_pages

# Loaders get this in place of the checkpoint's path.
ABSENT = "weights-that-were-not-downloaded.safetensors"

_LFS_POINTER = b"version https://git-lfs"
_BLOCK, _NESTED_BLOCK = 64, 256


def are_present(files: Iterable[Any]) -> bool:
    """A clone that skipped its large files has a short text in place of each."""

    def is_present(path: Any) -> bool:
        with open(path, "rb") as file:
            return file.read(len(_LFS_POINTER)) != _LFS_POINTER

    return all(os.path.isfile(path) and is_present(path) for path in files)


def note_absent(source: object) -> None:
    _tracer.assume_of(
        "The weights of these were not fetched, and are taken to match the config", printable(str(source))
    )


def blank(shape: Iterable[int], dtype: torch.dtype) -> Tensor:
    """A CPU tensor. Small floats are ones, since a script may read such a weight and divide by it."""
    size = torch.Size(shape)
    if size.numel() * dtype.itemsize < LARGE_RECORD:
        return torch.full(size, int(dtype.is_floating_point), device="cpu").to(dtype)
    storage = zero_pages(size.numel() * dtype.itemsize)
    _tracer.mark_file_backed(storage._cdata)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(size)


def outline(model: nn.Module) -> dict[str, Tensor]:
    """A meta tensor for each one in the model's checkpoint. A weight that ZeRO has split has its whole shape."""
    return {
        name: torch.empty(getattr(value, "ds_shape", value.shape), dtype=value.dtype, device="meta")
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }


def _in_4_bits(layer: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    functional, weight = importlib.import_module("bitsandbytes.functional"), layer.weight
    shape = torch.Size([layer.out_features, layer.in_features])
    blocks, nested = -(-shape.numel() // _BLOCK), None
    if weight.compress_statistics:
        scales = blank([-(-blocks // _NESTED_BLOCK)], torch.float32)
        code = functional.create_dynamic_map()
        nested = functional.QuantState(scales, code=code, blocksize=_NESTED_BLOCK, dtype=torch.float32)
    state = functional.QuantState(
        blank([blocks], torch.uint8 if nested else torch.float32),
        shape=shape,
        code=functional.get_4bit_type(weight.quant_type, device="cpu"),
        blocksize=_BLOCK,
        quant_type=weight.quant_type,
        dtype=dtype,
        offset=torch.ones((), device="cpu") if nested else None,
        state2=nested,
    )
    packed = blank([-(-shape.numel() // (2 * weight.quant_storage.itemsize)), 1], weight.quant_storage)
    return {"weight": packed} | {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}


def quantised_by_bitsandbytes(layer: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """What a quantised checkpoint holds for that layer's weight. It is empty for any other kind of layer."""
    layers: Any = sys.modules.get("bitsandbytes.nn")
    if layers and isinstance(layer, layers.Linear4bit):
        return _in_4_bits(layer, dtype)
    if layers and isinstance(layer, layers.Linear8bitLt):
        rows, columns = layer.out_features, layer.in_features
        return {"weight": blank([rows, columns], torch.int8), "SCB": blank([rows], torch.float32)}
    return {}


def checkpoint_of(
    shapes: dict[str, Tensor], parts_of: Callable[[str], dict[str, Tensor]] = lambda _: {}
) -> dict[str, Tensor]:
    """`parts_of` gives the tensors that stand for a quantised weight, named from its layer."""
    found: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        parts = parts_of(name) if name.endswith(".weight") else {}
        layer = name.removesuffix("weight")
        found |= {layer + key: part for key, part in parts.items()} or {name: blank(shape.shape, shape.dtype)}
    return found
