"""The Hugging Face Hub's client: an upload would replace a published model with one that has no weights."""

from __future__ import annotations

from typing import Any

from memplan._base.patching import after_import
from memplan._native import _tracer
from memplan._worker.sandbox.view import View

_UPLOADS = ("create_commit", "preupload_lfs_files", "upload_folder", "upload_large_folder")


def _refuse(*_: Any, **__: Any) -> None:
    _tracer.refuse("it uploads to the Hugging Face Hub, and a trace has no weights: turn off push_to_hub")


def _refuse_uploads(module: Any) -> None:
    for name in _UPLOADS:
        if hasattr(module.HfApi, name):
            setattr(module.HfApi, name, _refuse)
            setattr(module, name, _refuse)


def guard_files(_: View) -> None:
    after_import("huggingface_hub.hf_api", _refuse_uploads)
