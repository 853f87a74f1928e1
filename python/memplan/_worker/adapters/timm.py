"""timm: a pretrained model keeps its initial weights. They are loaded on the CPU, so the GPU sees no change."""

from __future__ import annotations

from typing import Any

from memplan._base.patching import Function, after_import, wrap
from memplan._worker.stand_ins import weights

TESTED = "1.0"


def _keep_initial_weights(builder: Any) -> None:
    @wrap(builder, "load_pretrained")
    def _(load: Function, model: Any, pretrained_cfg: Any = None, *args: Any, **kwargs: Any) -> None:
        kind, source = builder._resolve_pretrained_source(pretrained_cfg or getattr(model, "pretrained_cfg", {}))
        if kind in ("hf-hub", "url", "local-dir"):
            weights.note_absent(source[0] if isinstance(source, tuple) else source)
        else:
            load(model, pretrained_cfg, *args, **kwargs)


def skip_weights() -> None:
    after_import("timm.models._builder", _keep_initial_weights)
