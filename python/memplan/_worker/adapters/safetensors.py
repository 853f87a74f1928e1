"""safetensors: its Rust code reads and writes files by itself, and would write out every byte of the weights."""

from __future__ import annotations

import json
import struct
from typing import Any

import torch

from memplan._base.patching import after_import, rebind
from memplan._worker.device.serialization import LARGE_RECORD
from memplan._worker.sandbox.checkpoints import place_for
from memplan._worker.sandbox.view import View, absolute

_DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
}  # fmt: skip


def _write_safetensors(tensors: dict[str, torch.Tensor], path: str, metadata: dict[str, str] | None) -> None:
    """A valid file, with holes in place of the large tensors."""
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    size, offsets = 0, {}
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        dtype = _DTYPES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [size, size + tensor.nbytes]}
        offsets[name] = size
        size += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(start + size)
        for name, tensor in tensors.items():
            if 0 < tensor.nbytes < LARGE_RECORD and tensor.is_cpu:
                contents = bytearray(tensor.nbytes)
                torch.frombuffer(contents, dtype=tensor.dtype).copy_(tensor.detach().flatten())
                file.seek(start + offsets[name])
                file.write(contents)


def guard_files(view: View) -> None:
    def guard_package(package: Any) -> None:
        serialize_file, safe_open = package.serialize_file, package.safe_open

        def diverted_serialize(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return serialize_file(tensors, place_for(view, filename), *args, **kwargs)

        class OverlaidOpen:
            def __new__(cls, filename: Any, *args: Any, **kwargs: Any) -> Any:
                if "backend" in kwargs:
                    kwargs["backend"] = "mmap"
                return safe_open(view.resolve(absolute(filename)), *args, **kwargs)

        rebind(serialize_file, diverted_serialize)
        rebind(safe_open, OverlaidOpen)

    def guard_torch_module(module: Any) -> None:
        def save_file(tensors: dict[str, torch.Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
            _write_safetensors(tensors, place_for(view, filename), metadata)

        rebind(module.save_file, save_file)

    after_import("safetensors", guard_package)
    after_import("safetensors.torch", guard_torch_module)
