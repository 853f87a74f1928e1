"""tokenizers: its Rust code reads and writes tokenizer.json by itself."""

from __future__ import annotations

from typing import Any

from memplan._base.patching import Function, after_import, wrap
from memplan._worker.sandbox.view import View, absolute


def guard_files(view: View) -> None:
    def guard(module: Any) -> None:
        @wrap(module.Tokenizer, "save")
        def _(original: Function, tokenizer: object, path: str, *args: Any, **kwargs: Any) -> None:
            original(tokenizer, view.for_replacing(absolute(path)), *args, **kwargs)

        from_file = module.Tokenizer.from_file
        module.Tokenizer.from_file = staticmethod(lambda path: from_file(view.resolve(absolute(path))))

    after_import("tokenizers", guard)
