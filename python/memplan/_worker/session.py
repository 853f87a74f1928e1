"""One traced run, from the takeover of the device to the end of the process.

The tracer's extension is imported only after `check_torch`, since under another torch it would not even load.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from memplan._base.allocator_settings import allocator_from
from memplan._base.errors import MemplanError, ScriptFailed, Unsupported
from memplan._base.processes import Channel, decode_message, encode_message
from memplan._base.sources import PACKAGE_FOLDER, classify, is_installed
from memplan._base.text import printable
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.job import ConfigProgram, TraceFindings, TraceJob
from memplan._formats.job_folder import JobFolder
from memplan._formats.layouts import ParallelSurvey
from memplan._formats.measurements import Measurement, Platform
from memplan._formats.messages import Problem
from memplan._formats.trace_properties import update_properties
from memplan._gpus.cache import Cache
from memplan._native import _core
from memplan._torch.build_check import check_torch
from memplan._torch.versions import installed_versions
from memplan._worker import adapters, sandbox
from memplan._worker.peers import Peers

if TYPE_CHECKING:
    from memplan._executor.executor import Executor
    from memplan._worker.programs.survey import Surveyor
    from memplan._worker.proof.observer import Observer

_NEEDS_DRIVER = ("CUDA driver", "NVIDIA driver", "No CUDA GPUs", "no CUDA-capable", "active drivers", "libcuda")


def take_over(gpu: GpuProfile) -> None:
    """Installs the virtual device. Libraries that look for a GPU when they are imported will find it."""
    check_torch()
    from memplan._native import _tracer
    from memplan._worker.device import install_device

    _tracer.start(gpu, False, None)
    _tracer.locate_sources(classify)
    install_device(gpu)
    adapters.replace_kernels()


def _own_traceback(error: BaseException) -> str:
    """The traceback without memplan's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(PACKAGE_FOLDER)]
    return "".join(summary.format())


def _installed_modules() -> list[str]:
    modules = [(name, module) for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)]
    # vars() does not run a lazy module's __getattr__, which could import more.
    return [name for name, module in modules if is_installed(str(vars(module).get("__file__")))]


class Session:
    def __init__(self, folder: JobFolder, channel: Channel | None = None) -> None:
        """A rank reaches the other ranks through `channel`."""
        self.folder = folder
        self.job = decode_message(folder.job.read_bytes(), TraceJob)
        self._peers = Peers(channel if self.job.rank else None)
        self._settings = self.job.settings
        self._gpu = self._settings.gpu
        self._unmeasured: list[str] = []
        self._measured: dict[str, Measurement] = {}
        self._has_device = False
        self._surveyor: Surveyor | None = None
        self._observer: Observer | None = None
        self._was_stopped = False
        self.executor: Executor | None = None
        self.parallel_survey: ParallelSurvey | None = None

    def run(self, program: Callable[[Session], None]) -> NoReturn:
        # The script may fork, and only this process reports.
        self._process = os.getpid()
        try:
            self._begin()
            program(self)
        except SystemExit as request:
            if request.code not in (None, 0):
                if not isinstance(request.code, int):
                    print(request.code, file=sys.stderr)
                self._fail(ScriptFailed(f"{self.job.subject} exited with {request.code!r}"))
        except BaseException as error:
            explained, details = self._explain(error), _own_traceback(error)
            # Where nobody sees this process's output, or the caller gets an exception, the traceback goes with it.
            if self.job.quiet or self.job.caller:
                explained = type(explained)(f"{explained}\n\n{details}")
            elif explained is not error:
                print(details, end="", file=sys.stderr)
            self._fail(explained)
        self.finish()

    def _explain(self, error: BaseException) -> MemplanError:
        if self._has_device:
            from memplan._native import _tracer

            # A refusal inside an op reaches Python as one of torch's errors, which quotes it.
            if (refusal := _tracer.last_refusal()) and refusal in str(error):
                return Unsupported(f"cannot trace this: {refusal.splitlines()[0]}")
        if isinstance(error, MemplanError):
            return error
        message = f"{self.job.subject} raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if any(sign in str(error) for sign in _NEEDS_DRIVER):
            message += (
                ". Code that calls CUDA itself cannot be traced: wrap it in torch.library.custom_op, with register_fake"
            )
        return ScriptFailed(message)

    def restart(self) -> None:
        """Starts the trace afresh. Tensors that exist already are no part of it."""
        from memplan._native import _tracer

        _tracer.start(self._gpu, self._settings.routing == "worst", self._find_measurement)

    def _begin(self) -> None:
        take_over(self._gpu)
        self._has_device = True
        from memplan._worker.device import cuda_memory, process_groups
        from memplan._worker.device.training import Training

        self.restart()
        self._read_cache()
        cuda_memory.install(self._gpu, self._allocator)
        self.training = Training(self._settings.steps, self._count_step, self._stop_early)
        self._progress = os.open(self.folder.progress, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        # The warm worker still has the libraries of earlier jobs, which this job's report must not name.
        wanted = {name.partition(".")[0] for name in self.job.caller.modules} if self.job.caller else set()
        self._left_over = adapters.imported_libraries() - wanted
        adapters.guard_files(sandbox.enter(self.folder))
        self._collectives = process_groups.install(self._peers)
        if self.job.rank:
            process_groups.become_rank(self.job.rank)
        if self.job.observes:
            from memplan._worker.proof.observer import Observer

            self._observer = Observer()
        self._prepare_executor()

    def _prepare_executor(self) -> None:
        if self.job.survey:
            from memplan._worker.programs.survey import Surveyor

            self.executor = self._surveyor = Surveyor(self.job.survey)
        elif self.job.plan:
            from memplan._executor.executor import Executor
            from memplan._worker.device.traced_link import TracedLink

            self.executor = Executor(self.job.plan, TracedLink)

    def _read_cache(self) -> None:
        from memplan._native import _tracer

        try:
            cache = Cache()
            if platform := cache.closest_platform(Platform(self._gpu.device_name, *installed_versions())):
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
        """The variable is read only when it is needed, since scripts often set it themselves."""
        return allocator_from(os.environ) if self._settings.allocator is None else self._settings.allocator

    def _count_step(self) -> None:
        os.write(self._progress, b".")

    def _stop_early(self) -> NoReturn:
        self._was_stopped = True
        # A config's loop has no end, so stopping it cuts nothing short.
        if isinstance(self.job.program, ConfigProgram):
            self.finish()
        self.finish(f"The script was stopped after {self.training.steps} steps; --steps all runs it to its end.")

    def _final_trace(self, notes: list[str]) -> _core.Trace:
        from memplan._native import _tracer

        self.training.label_everything()
        trace = _core.Trace.decode(_tracer.snapshot())
        if not any(trace.op_counts.values()):
            notes.append("The script put nothing on the GPU: check that it selects the cuda device.")
        elif not self.training.steps:
            notes.append("No training step was seen, so this covers only what the script did run.")
        if self._collectives.largest_group > 1:
            notes.append("Other ranks are taken to hold the same values, and collectives to take no time.")
        trace.assumptions = [*notes, *trace.assumptions]
        update_properties(
            trace,
            allocator=printable(self._allocator()),
            communicators=len(self._collectives.communicators),
            adapters=adapters.versions_of(adapters.imported_libraries() - self._left_over),
        )
        return trace

    def finish(self, *notes: str) -> NoReturn:
        if os.getpid() == self._process:
            trace = self._final_trace(list(notes))
            findings = TraceFindings(
                unmeasured=self._unmeasured,
                libraries=_installed_modules(),
                survey=self._surveyor.result() if self._surveyor else None,
                parallel_survey=self.parallel_survey,
                observations=self._observer.result(not self._was_stopped) if self._observer else None,
            )
            self.folder.findings.write_bytes(encode_message(findings))
            # The trace takes its name only once it is whole.
            self.folder.payload.write_bytes(trace.encode())
            self.folder.payload.replace(self.folder.trace)
        self._exit(0)

    def _fail(self, error: MemplanError) -> NoReturn:
        if os.getpid() == self._process:
            self.folder.error.write_bytes(encode_message(Problem.of(error)))
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        # sys.exit would not do: the script could catch it, and tearing down torch takes long.
        try:
            atexit._run_exitfuncs()
            for file in (sys.stdout, sys.stderr, *sandbox.open_files):
                with contextlib.suppress(OSError, ValueError, AttributeError):
                    file.flush()
        finally:
            os._exit(status)
