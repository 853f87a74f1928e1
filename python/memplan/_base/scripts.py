"""Runs a script in this process, as `python script.py` would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import sys
import threading
import types
from pathlib import Path

from memplan._base.errors import BadInput


def check_script(script: Path) -> None:
    if not script.is_file():
        raise BadInput(f"{script} is not a file: name the Python script that trains the model")


def run_as_main(argv: list[str]) -> None:
    file = os.path.abspath(argv[0])
    code = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    module = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", file)
    vars(module).update(__file__=file, __loader__=loader, __cached__=None, __builtins__=builtins)
    sys.modules["__main__"] = module
    sys.argv = argv
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    exec(code, vars(module))
    # As the interpreter does: wakes idle thread pools, then waits for the script's threads.
    threading._shutdown()  # type: ignore[attr-defined]
