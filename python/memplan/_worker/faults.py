"""Ends a trace at the first sign that it is incomplete, even if the program would catch the error and go on.

Such an error is memplan's doing and would not happen on a real GPU, so what follows it is not the real run.
"""

from __future__ import annotations

import contextlib
import os
import posix
import signal
import sys
import threading
import traceback
import weakref
from typing import Any, NoReturn

from memplan._base.errors import BadInput, MemplanError, ScriptFailed, Unsupported
from memplan._base.patching import Function, replace, wrap
from memplan._base.processes import encode_message
from memplan._base.sources import PACKAGE_FOLDER, classify
from memplan._formats.job_folder import JobFolder
from memplan._formats.messages import Problem
from memplan._worker.sandbox import open_files

_TRACING_CODE = tuple(PACKAGE_FOLDER + name for name in ("_worker", "_executor", "_sharding", "_torch"))
_KERNEL_CODE = (
    *(PACKAGE_FOLDER + name for name in ("_worker/device", "_worker/adapters", "_executor")),
    *("/torch/_meta_registrations.py", "/torch/_decomp/", "/torch/_refs/"),
)
# How the errors of the tracer's own C++ begin. Torch turns them all into a RuntimeError.
_NATIVE_BUGS = ("an op's argument is not", "invalid DType", "vector::", "map::at", "unordered_map::at", "std::")


class WouldFailToo(Unsupported, ValueError):
    """A refusal where the real run would raise a ValueError as well. The program is free to catch it."""


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _files_of(error: BaseException) -> list[str]:
    """Its traceback's files, from the frame that caught it to the one that raised it."""
    return [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]


def own_traceback(error: BaseException) -> str:
    """The traceback without memplan's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(PACKAGE_FOLDER)]
    return "".join(summary.format())


def is_tracers_bug(error: BaseException) -> bool:
    """Whether the code that stands in for a kernel broke. For bad operands, it raises a RuntimeError as torch does."""
    if type(error) in (AssertionError, AttributeError, KeyError, TypeError):
        return any(code in file for file in _files_of(error)[-1:] for code in _KERNEL_CODE)
    return isinstance(error, RuntimeError | IndexError) and str(error).startswith(_NATIVE_BUGS)


class Faults:
    def __init__(self, folder: JobFolder, worker: int, attaches_details: bool) -> None:
        """`worker` is the process that traces. With `attaches_details`, tracebacks go with the error, unprinted."""
        self._folder, self._worker, self._attaches_details = folder, worker, attaches_details
        self._unsettled: weakref.WeakSet[MemplanError] = weakref.WeakSet()

    def record(self, error: MemplanError, details: str = "") -> None:
        """Only the job's first error is kept, since it tends to cause the others."""
        if details and self._attaches_details:
            error = type(error)(f"{error}\n\n{details}")
        draft = self._folder.path / f"error-{os.getpid()}-{threading.get_ident()}"
        draft.write_bytes(encode_message(Problem.of(error)))
        with contextlib.suppress(FileExistsError):
            posix.link(draft, self._folder.error)
            # If the children of a spawn failed, memplan goes on to trace them as ranks.
            if not self._attaches_details and (os.getpid() == self._worker or not self._folder.spawning.exists()):
                print(details, end="", file=sys.stderr)

    def stop(self, error: MemplanError, details: str) -> NoReturn:
        """Ends the job from any of its threads or processes."""
        try:
            self.record(error, details)
            open_files.flush()
            if os.getpid() != self._worker:
                # The worker might wait forever for what this child was to do.
                os.kill(self._worker, signal.SIGKILL)
        finally:
            os._exit(1)

    def _on_refusal(self, message: bytes) -> None:
        text = message.decode(errors="replace").partition("\n")[0]
        cause = text.removeprefix("memplan ").removeprefix("cannot trace ").removeprefix("this: ")
        stack = [frame for frame in traceback.extract_stack() if not frame.filename.startswith((PACKAGE_FOLDER, "<f"))]
        details = "Traceback (most recent call last):\n" + "".join(traceback.format_list(stack))
        self.stop(Unsupported(f"cannot trace this: {cause}"), details)

    def _settle(self, error: MemplanError) -> None:
        """Nothing will handle this error any further. It counts if the tracer raised it and the program caught it."""
        files = _files_of(error)
        was_caught = files and not files[0].startswith(PACKAGE_FOLDER) and not isinstance(error, WouldFailToo)
        if was_caught and isinstance(error, BadInput | Unsupported) and files[-1].startswith(_TRACING_CODE):
            self.stop(type(error)(f"{error} (the script caught this error)"), own_traceback(error))

    def settle_all(self) -> None:
        """For the errors that the program still holds at its end, as a Future does."""
        for error in list(self._unsettled):
            self._settle(error)

    def _watch_python_errors(self) -> None:
        @wrap(MemplanError, "__init__")
        def _(initialize: Function, error: MemplanError, *args: Any) -> None:
            initialize(error, *args)
            self._unsettled.add(error)

        # Keeping the error until the end would keep its frames' tensors alive, and so change the trace.
        replace(MemplanError, __del__=lambda error: self._settle(error))

    def _watch_threads(self) -> None:
        def on_death(report: Function, thread: threading.Thread) -> None:
            error = sys.exc_info()[1]
            # A library's own thread, such as one that checks for updates, may die without the training being lost.
            files = _files_of(error) if isinstance(error, Exception) else []
            if error and os.getpid() == self._worker and any(classify(f)[1] or "/torch/" in f for f in files):
                failed = ScriptFailed(f"the thread {thread.name} died of {first_line(error)}")
                self.stop(error if isinstance(error, MemplanError) else failed, own_traceback(error))
            report(thread)

        # This sits below threading.excepthook, which the program may replace.
        @wrap(threading, "_make_invoke_excepthook")
        def _(make: Function) -> Function:
            report = make()
            return lambda thread: on_death(report, thread)

    def watch(self) -> None:
        from memplan._native import _tracer

        _tracer.on_refusal(self._on_refusal)
        self._watch_python_errors()
        self._watch_threads()
