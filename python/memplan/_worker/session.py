"""One traced run, from the takeover of the device to the end of the process."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from memplan import _core
from memplan._build_check import check_torch
from memplan._cache import Cache, Measurement
from memplan._files import printable
from memplan._gpu_profile import GpuProfile
from memplan._job import Job
from memplan._process import Channel
from memplan._settings import Settings, allocator_from
from memplan._sources import classify, is_installed
from memplan._worker import overlay_calls
from memplan._worker.overlay import Overlay
from memplan._worker.peers import Peers
from memplan.errors import MemplanError, ScriptFailed, Unsupported

if TYPE_CHECKING:
    from memplan._executor.executor import Executor
    from memplan._worker.survey import Surveyor

_REFUSAL = "memplan cannot trace this: "
_NEEDS_DRIVER = ("CUDA driver", "NVIDIA driver", "No CUDA GPUs", "no CUDA-capable", "active drivers", "libcuda")


def take_over(gpu: GpuProfile) -> None:
    """Installs the virtual device. Libraries that look for a GPU when they are imported will find it."""
    check_torch()
    from memplan import _tracer
    from memplan._worker.torch_internals import install_all

    _tracer.start(gpu, False, None)
    _tracer.locate_sources(classify)
    install_all(gpu)


def _own_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(package)]
    return "".join(summary.format())


def _explain(error: BaseException) -> MemplanError:
    text = str(error)
    if _REFUSAL in text:
        return Unsupported("cannot trace this: " + text.partition(_REFUSAL)[2].splitlines()[0])
    if isinstance(error, MemplanError):
        return error
    message = f"the script raised {type(error).__name__}: {text.partition(chr(10))[0]}"
    if any(sign in text for sign in _NEEDS_DRIVER):
        message += (
            ". Code that calls CUDA itself cannot be traced: wrap it in torch.library.custom_op, with register_fake"
        )
    return ScriptFailed(message)


class Session:
    def __init__(self, job: Job, settings: Settings, channel: Channel | None = None) -> None:
        self._peers = Peers(channel)
        self._job = job
        self._settings = settings
        self._gpu = settings.gpu
        self._process = os.getpid()
        self._overlay = Overlay(job.diverted, job.made_folders)
        self._unmeasured: list[str] = []
        self._measured: dict[str, Measurement] = {}
        self.executor: Executor | None = None
        self._surveyor: Surveyor | None = None
        self.findings: dict[str, Any] | None = None

    def run(self, program: Callable[[Session], None], traceback_in_error: bool = False) -> NoReturn:
        try:
            self._begin()
            program(self)
        except SystemExit as request:
            if request.code not in (None, 0):
                if not isinstance(request.code, int):
                    print(request.code, file=sys.stderr)
                self._fail(ScriptFailed(f"the script exited with {request.code!r}"))
        except BaseException as error:
            explained, details = _explain(error), _own_traceback(error)
            if traceback_in_error:
                explained = type(explained)(f"{explained}\n\n{details}")
            elif not isinstance(error, MemplanError) or _REFUSAL in str(error):
                print(details, end="", file=sys.stderr)
            self._fail(explained)
        self.finish()

    def restart(self) -> None:
        """Tensors that exist already are no part of the trace."""
        from memplan import _tracer

        _tracer.start(self._gpu, self._settings.routing == "worst", self._find_measurement)

    def _begin(self) -> None:
        take_over(self._gpu)
        from memplan._worker import checkpoints
        from memplan._worker.torch_internals import cuda_memory, process_groups
        from memplan._worker.training import Training

        self.restart()
        self._read_cache()
        cuda_memory.install(self._gpu, self._allocator)
        self.training = Training(self._settings.steps, self._count_step, self._stop_early)
        self._progress = os.open(self._job.progress, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._overlay.on_divert = checkpoints.note_diverted
        overlay_calls.install(self._overlay)
        checkpoints.install(self._overlay)
        details = self._job.request()[1]
        self._collectives = process_groups.install(self._peers)
        if details.get("rank"):
            process_groups.become_rank(*details["rank"])
        self._prepare_executor(details)

    def _prepare_executor(self, details: dict[str, Any]) -> None:
        if details.get("survey") is not None:
            from memplan._worker.survey import Surveyor

            self.executor = self._surveyor = Surveyor(details["survey"])
        elif details.get("plan") is not None:
            from memplan._executor.executor import Executor
            from memplan._worker.traced_link import TracedLink

            self.executor = Executor(details["plan"], TracedLink)

    def _read_cache(self) -> None:
        from memplan import _tracer

        try:
            cache = Cache()
            if platform := cache.platform_for(self._gpu):
                self._measured = cache.read(platform)
                _tracer.assume(f"Measured footprints are those cached for {printable(str(platform))}.")
        except MemplanError as error:
            _tracer.assume(f"No measurement was used: {printable(str(error))}.")
        if self._gpu.major != 9 or not _core.BUILT_FOR_TORCH.startswith("2.11."):
            _tracer.assume(
                "The rules for kernels' temporaries were checked on Hopper GPUs under torch 2.11, and are taken to "
                "hold here too; `memplan calibrate` measures them."
            )

    def _find_measurement(self, call: str) -> tuple[str, str, float] | None:
        if found := self._measured.get(call):
            return found.first, found.steady, found.seconds
        self._unmeasured.append(call)
        return None

    def _allocator(self) -> str:
        """Read late, since scripts often set the variable themselves."""
        return allocator_from(os.environ) if self._settings.allocator is None else self._settings.allocator

    def _count_step(self) -> None:
        os.write(self._progress, b".")

    def _stop_early(self) -> NoReturn:
        if self._job.request()[1].get("endless"):
            self.finish()
        self.finish(f"The script was stopped after {self.training.steps} steps; --steps all runs it to its end.")

    def finish(self, *notes: str) -> NoReturn:
        from memplan import _tracer

        if os.getpid() == self._process:
            self.training.label_everything()
            trace = _core.Trace.decode(_tracer.snapshot())
            if not any(trace.op_counts.values()):
                notes += ("The script put nothing on the GPU: check that it selects the cuda device.",)
            elif not self.training.steps:
                notes += ("No training step was seen, so this covers only what the script did run.",)
            trace.properties = {"allocator": printable(self._allocator())}
            if self._collectives.largest_group > 1:
                trace.properties |= {"communicators": str(len(self._collectives.communicators))}
                notes += ("Other ranks are taken to hold the same values, and collectives to take no time.",)
            trace.assumptions = [*notes, *trace.assumptions]
            self._job.unmeasured.write_text("".join(f"{call}\n" for call in self._unmeasured))
            modules = [
                (name, vars(module)) for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)
            ]
            libraries = [name for name, contents in modules if is_installed(str(contents.get("__file__")))]
            survey = self._surveyor.result() if self._surveyor else self.findings
            self._job.findings.write_text(json.dumps([libraries, survey]))
            self._job.payload.write_bytes(trace.encode())
            self._job.payload.replace(self._job.trace)
        self._exit(0)

    def _fail(self, error: MemplanError) -> NoReturn:
        if os.getpid() == self._process:
            self._job.error.write_text(json.dumps([type(error).__name__, str(error)]))
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        # Not sys.exit: the script could catch it, and tearing down torch takes long.
        try:
            atexit._run_exitfuncs()
            for file in (sys.stdout, sys.stderr, *overlay_calls.open_files):
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    file.flush()
        finally:
            os._exit(status)
