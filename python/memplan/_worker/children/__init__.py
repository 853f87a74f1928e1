"""The processes that a program starts. They share its view of the files, and may not use the GPU unnoticed.

A child gets the virtual device too, so it takes the branches that it would take on a GPU. Nobody reads its trace, so
its first allocation or op there is refused. The children of torch.multiprocessing.spawn are then traced as ranks.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from memplan._base.patching import Function, wrap
from memplan._base.sources import PACKAGE_FOLDER
from memplan._formats.job_folder import JobFolder

USES_GPU = (
    "a child process uses the GPU, and only the script's own process is traced: call that code directly, trace the "
    "child's script by itself, or use --world-size if the children are ranks"
)
_HOOK_FOLDER = os.path.join(os.path.dirname(__file__), "on_path")
# A command that starts a Python which ignores the PYTHONPATH that it was given.
_ESCAPES = re.compile(r"\bpython[\d.]* +(-\w+ +)*-[a-zB]*[IES]|(\bPYTHONPATH=|\benv -i ).*\b(python|torchrun)")


def _with_hook(path: str) -> str:
    return os.pathsep.join([_HOOK_FOLDER, *(part for part in path.split(os.pathsep) if path and part != _HOOK_FOLDER)])


def reach_python_children(
    folder: JobFolder, worker: int | None, resolve: Callable[[str], str], on_escape: Callable[[str], None]
) -> None:
    """Has each new Python run `on_path/sitecustomize.py`. Without a `worker` that traces, it keeps its real GPU."""
    variables = {
        "MEMPLAN_CHILD_FOLDER": str(folder.path),
        "MEMPLAN_CHILD_WORKER": str(worker or ""),
        "MEMPLAN_CHILD_PREFIX": sys.prefix,
        "MEMPLAN_CHILD_PACKAGES": os.path.dirname(PACKAGE_FOLDER.rstrip(os.sep)),
        "MEMPLAN_CHILD_REFUSAL": USES_GPU,
    }

    # os.environ calls putenv, so a script that sets its own PYTHONPATH still passes the hook on.
    @wrap(os, "putenv")
    def _(putenv: Function, name: Any, value: Any) -> None:
        putenv(name, _with_hook(os.fsdecode(value)) if os.fsdecode(name) == "PYTHONPATH" else value)

    for name, value in (variables | {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}).items():
        os.putenv(name, value)

    def check(command: Any) -> None:
        words = [command] if isinstance(command, str | bytes | os.PathLike) else command
        if isinstance(words, list | tuple) and _ESCAPES.search(line := " ".join(map(os.fsdecode, words))):
            on_escape(line.partition("\n")[0][:80])

    @wrap(subprocess.Popen, "__init__")
    def _(start: Function, process: object, args: Any, *rest: Any, **options: Any) -> None:
        check(args)
        if isinstance(given := options.get("env"), Mapping):
            given = {os.fsdecode(name): value for name, value in given.items()}
            options["env"] = given | variables | {"PYTHONPATH": _with_hook(os.fsdecode(given.get("PYTHONPATH", "")))}
        if options.get("cwd"):
            options["cwd"] = resolve(os.path.abspath(os.fsdecode(options["cwd"])))
        start(process, args, *rest, **options)

    @wrap(os, "system")
    def _(system: Function, command: Any) -> Any:
        check(command)
        return system(command)
