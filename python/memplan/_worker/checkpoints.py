"""Checkpoint writers and readers that are native code, and so pass the overlay by."""

from __future__ import annotations

import io
import json
import os
import stat
import struct
import sys
import zipfile
from typing import Any

import torch

from memplan import _tracer
from memplan._worker.overlay import Overlay
from memplan._worker.overlay_calls import absolute
from memplan._worker.patching import Function, after_import, wrap
from memplan._worker.torch_internals.serialization import LARGE_RECORD, sparse_records

_SAFETENSORS_DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
}  # fmt: skip


def note_diverted() -> None:
    _tracer.assume("Checkpoints were not saved, and no existing file was replaced, moved or deleted.")


def _is_path(target: object) -> bool:
    return isinstance(target, str | bytes | os.PathLike)


def _path_of(file: Any) -> str | None:
    """The regular file behind an open file object, if it has one with a name."""
    try:
        status = os.fstat(file.fileno())
    except (AttributeError, OSError, ValueError):
        return None
    return absolute(file.fileno()) if stat.S_ISREG(status.st_mode) and status.st_nlink else None


def _guard_torch(overlay: Overlay) -> None:
    def divert_open_file(file: Any, path: str) -> None:
        if not overlay.is_diverted(path):
            file.flush()
            with open(overlay.divert(path), "w+b") as diverted:
                os.dup2(diverted.fileno(), file.fileno())

    @wrap(torch.serialization, "save")
    def save(original: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if _is_path(f):
            f = overlay.divert(absolute(f))
        elif path := _path_of(f):
            divert_open_file(f, path)
        else:
            original(obj, f, *args, **kwargs)
            return
        with sparse_records():
            original(obj, f, *args, **kwargs)

    @wrap(torch.serialization, "load")
    def load(original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_path(f):
            path = overlay.resolve(absolute(f)) if os.path.exists(f) else None
        else:
            path = _path_of(f) if isinstance(f, io.BufferedReader) and f.tell() == 0 else None
        if path is not None and zipfile.is_zipfile(path):
            return original(path, *args, **kwargs | {"mmap": True})
        return original(f, *args, **kwargs)

    def save_scripted(original: Function, module: object, f: Any, **kwargs: Any) -> Any:
        return original(module, overlay.divert(absolute(f)), **kwargs)

    torch.save, torch.load = save, load
    wrap(vars(torch.jit)["RecursiveScriptModule"], "save")(save_scripted)


def _write_safetensors(tensors: dict[str, torch.Tensor], path: str, metadata: dict[str, str] | None) -> None:
    """A valid file, with holes in place of the large tensors."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    size = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        dtype = _SAFETENSORS_DTYPES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [size, size + tensor.nbytes]}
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
                file.seek(start + header[name]["data_offsets"][0])
                file.write(contents)


def _rebind(original: object, replacement: object) -> None:
    """For modules that imported a function by name before it was patched."""
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is original:
                setattr(module, name, replacement)


def _guard_safetensors(overlay: Overlay) -> None:
    def guard_package(package: Any) -> None:
        serialize_file, safe_open = package.serialize_file, package.safe_open

        def diverted_serialize(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            return serialize_file(tensors, overlay.divert(absolute(filename)), *args, **kwargs)

        class OverlaidOpen:
            def __new__(cls, filename: Any, *args: Any, **kwargs: Any) -> Any:
                if "backend" in kwargs:
                    kwargs["backend"] = "mmap"
                return safe_open(overlay.resolve(absolute(filename)), *args, **kwargs)

        _rebind(serialize_file, diverted_serialize)
        _rebind(safe_open, OverlaidOpen)

    def guard_torch_module(module: Any) -> None:
        def save_file(tensors: dict[str, torch.Tensor], filename: Any, metadata: dict[str, str] | None = None) -> None:
            _write_safetensors(tensors, overlay.divert(absolute(filename)), metadata)

        _rebind(module.save_file, save_file)

    after_import("safetensors", guard_package)
    after_import("safetensors.torch", guard_torch_module)


def _guard_libraries(overlay: Overlay) -> None:
    def guard_tokenizers(module: Any) -> None:
        @wrap(module.Tokenizer, "save")
        def _(original: Function, tokenizer: object, path: str, *args: Any, **kwargs: Any) -> None:
            original(tokenizer, overlay.divert(absolute(path)), *args, **kwargs)

        from_file = module.Tokenizer.from_file
        module.Tokenizer.from_file = staticmethod(lambda path: from_file(overlay.resolve(absolute(path))))

    def guard_lightning(module: Any) -> None:
        # Lightning builds the whole file in memory, and may send it to a remote store.
        def save(checkpoint: object, filepath: Any) -> None:
            if "://" in str(filepath):
                note_diverted()
            else:
                torch.save(checkpoint, filepath)

        _rebind(module._atomic_save, save)

    def guard_hub(module: Any) -> None:
        def refuse(*_: Any, **__: Any) -> None:
            _tracer.refuse("it uploads to the Hugging Face Hub, and a trace has no weights: turn off push_to_hub")

        for name in ("create_commit", "preupload_lfs_files", "upload_folder", "upload_large_folder"):
            if hasattr(module.HfApi, name):
                setattr(module.HfApi, name, refuse)
                setattr(module, name, refuse)

    after_import("tokenizers", guard_tokenizers)
    after_import("huggingface_hub.hf_api", guard_hub)
    for package in ("lightning.fabric", "lightning_fabric"):
        after_import(f"{package}.utilities.cloud_io", guard_lightning)


def install(overlay: Overlay) -> None:
    _guard_torch(overlay)
    _guard_safetensors(overlay)
    _guard_libraries(overlay)
