"""Runs a script or a module in this process, as `python` would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import runpy
import sys
import threading
import types
from collections.abc import Mapping
from pathlib import Path

from memplan._base.commands import LOCAL_RANK


def set_environment(variables: Mapping[str, str]) -> None:
    """Python has read PYTHONPATH already, so that one goes into sys.path too."""
    os.environ.update(variables)
    sys.path[:0] = [os.path.abspath(part) for part in variables.get("PYTHONPATH", "").split(os.pathsep) if part]


def run_as_main(argv: list[str]) -> None:
    """`argv` starts with a file, with -m and a module, or with -c and code."""
    argv = [word.replace(LOCAL_RANK, os.environ.get("LOCAL_RANK", LOCAL_RANK)) for word in argv]
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins)
    if argv[0] in ("-m", "-c"):
        sys.argv = [argv[0], *argv[2:]]
        sys.path.insert(0, os.getcwd())
        if argv[0] == "-m":
            # The function behind `python -m`. runpy.run_module would put the old __main__ back too early.
            runpy._run_module_as_main(argv[1])  # type: ignore[attr-defined]
        else:
            exec(compile(argv[1], "<string>", "exec", dont_inherit=True), vars(module))
    else:
        file = os.path.abspath(argv[0])
        code = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
        loader = importlib.machinery.SourceFileLoader("__main__", file)
        vars(module).update(__file__=file, __loader__=loader, __cached__=None)
        sys.argv = argv
        sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
        exec(code, vars(module))
    # As the interpreter does: wakes idle thread pools, then waits for the script's threads.
    threading._shutdown()  # type: ignore[attr-defined]
