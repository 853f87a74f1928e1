"""Python imports this file as it starts, in each child of a traced script. It may be another installation's Python."""

import importlib.machinery
import importlib.util
import json
import os
import signal
import sys
from typing import Any


def _run_own_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _refuse(*_: Any) -> None:
    # A Problem of memplan._formats.messages, which this Python cannot import.
    problem = {"type": "Problem", "kind": "Unsupported", "message": os.environ["MEMPLAN_CHILD_REFUSAL"]}
    with open(os.path.join(os.environ["MEMPLAN_CHILD_FOLDER"], "error"), "w") as file:
        json.dump(problem, file)
    os.kill(int(os.environ["MEMPLAN_CHILD_WORKER"]), signal.SIGKILL)
    os._exit(1)


class _ForeignTorchWatch:
    """The tracer does not load under another torch. That one is told that it has a GPU, and refused if it starts it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch.cuda" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                vars(module).update(is_available=lambda: True, device_count=lambda: 1, _lazy_init=_refuse)

            spec.loader.exec_module = execute_and_patch
        return spec


def _guard() -> None:
    # A script may call memplan, whose own workers guard themselves.
    if "MEMPLAN_CHILD_FOLDER" not in os.environ or "memplan._base.child_main" in getattr(sys, "orig_argv", ()):
        return
    if sys.prefix == os.environ["MEMPLAN_CHILD_PREFIX"]:
        sys.path.insert(0, os.environ["MEMPLAN_CHILD_PACKAGES"])
        try:
            from memplan._worker.children.python_child import main
        finally:
            del sys.path[0]
        main(os.environ["MEMPLAN_CHILD_FOLDER"], int(os.environ["MEMPLAN_CHILD_WORKER"] or 0))
    elif os.environ["MEMPLAN_CHILD_WORKER"]:
        sys.meta_path.insert(0, _ForeignTorchWatch())


_run_own_sitecustomize()
_guard()
