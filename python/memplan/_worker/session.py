"""One traced run, from the takeover of the device to the end of the process.

The tracer's extension is imported only after `check_torch`, since under another torch it would not even load.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from memplan._base.allocator_settings import ARENA
from memplan._base.commands import Launch
from memplan._base.errors import MemplanError, ScriptFailed, Unsupported
from memplan._base.processes import Channel, decode_message, encode_message
from memplan._base.scripts import set_environment
from memplan._base.sources import classify, is_installed
from memplan._base.text import printable
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.job import Retry, ScriptProgram, Settings, TraceFindings, TraceJob
from memplan._formats.job_folder import JobFolder
from memplan._formats.layouts import ParallelSurvey
from memplan._formats.measurements import Measurement, Platform
from memplan._formats.messages import CallMeasured, MeasureCall, Problem
from memplan._formats.trace_properties import update_properties
from memplan._gpus.cache import Cache
from memplan._native import _core
from memplan._torch.build_check import check_torch
from memplan._torch.versions import installed_versions
from memplan._worker import adapters, children, sandbox
from memplan._worker.children import stragglers
from memplan._worker.faults import Faults, first_line, is_tracers_bug, own_traceback
from memplan._worker.peers import Peers
from memplan._worker.sandbox import open_files
from memplan._worker.stand_ins import missing_packages

if TYPE_CHECKING:
    from memplan._executor.executor import Executor
    from memplan._worker.programs.survey import Surveyor
    from memplan._worker.proof.observer import Observer
    from memplan._worker.whole_run.follower import Follower

_STRAGGLER_SECONDS = 60
_NEEDS_DRIVER = ("CUDA driver", "NVIDIA driver", "No CUDA GPUs", "no CUDA-capable", "active drivers", "libcuda")


def _installed_cudnn() -> int:
    return int(installed_versions().cudnn or 0)


def take_over(gpu: GpuProfile) -> None:
    """Installs the virtual device. Libraries that look for a GPU when they are imported will find it."""
    check_torch()
    from memplan._native import _tracer
    from memplan._worker import compiler
    from memplan._worker.device import install_device

    _tracer.start(gpu, False, None, _installed_cudnn())
    _tracer.locate_sources(classify)
    install_device(gpu)
    compiler.install()
    adapters.replace_kernels()


def _installed_modules() -> list[str]:
    modules = [(name, module) for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)]
    # vars() does not run a lazy module's __getattr__, which could import more.
    return [name for name, module in modules if is_installed(str(vars(module).get("__file__")))]


class Session:
    def __init__(self, folder: JobFolder, channel: Channel | None = None) -> None:
        """A rank reaches the other ranks through `channel`."""
        self.folder = folder
        self.job = decode_message(folder.job.read_bytes(), TraceJob)
        self._channel = channel
        self._peers = Peers(channel if self.job.rank else None)
        self._settings = self.job.settings
        self._gpu = self._settings.gpu
        self._unmeasured: list[str] = []
        self._measured: dict[str, Measurement] = {}
        self._tracers_bug = self._caught = ""
        self._surveyor: Surveyor | None = None
        self._observer: Observer | None = None
        self._follower: Follower | None = None
        self._was_stopped = False
        self.executor: Executor | None = None
        self.parallel_survey: ParallelSurvey | None = None

    def run(self, program: Callable[[Session], None], start: JobFolder | None = None) -> NoReturn:
        """The program also sees the files that were written in `start`'s view."""
        # The script may fork, and only this process reports.
        self._process = os.getpid()
        # Where nobody sees this process's output, or the caller gets an exception, the traceback goes with the error.
        self._faults = Faults(self.folder, self._process, self.job.quiet or self.job.caller is not None)
        try:
            self._begin(JobFolder(Path(self.job.starts_from)) if self.job.starts_from else start)
            program(self)
        except SystemExit as request:
            if request.code not in (None, 0):
                if not isinstance(request.code, int):
                    print(request.code, file=sys.stderr)
                self._fail(ScriptFailed(f"{self.job.subject} exited with {request.code!r}"))
        except MemplanError as error:
            self._fail(error, own_traceback(error) if self.job.quiet or self.job.caller else "")
        except BaseException as error:
            if isinstance(self.job.program, ScriptProgram) and (variables := missing_packages.remedy_for(error)):
                self.hand_over(Launch(environment=variables))
            self._fail(self._explain(error), own_traceback(error))
        self.finish()

    def _explain(self, error: BaseException) -> MemplanError:
        if is_tracers_bug(error):
            return Unsupported(
                f"memplan's stand-in for a kernel failed with {first_line(error)}. That is a fault of memplan's, "
                "unless the call's operands are invalid"
            )
        message = f"{self.job.subject} raised {first_line(error)}"
        if any(sign in str(error) for sign in _NEEDS_DRIVER):
            message += (
                ". Code that calls CUDA itself cannot be traced: wrap it in torch.library.custom_op, with register_fake"
            )
        elif advice := sandbox.advice_for(error):
            message = f"{message.rstrip('.')}. {advice}"
        return ScriptFailed(message)

    def _note_error(self, error: Exception) -> None:
        """It is on its way out of a module or a backward pass. If the trace is completed, the script has caught it."""
        if is_tracers_bug(error):
            self._tracers_bug = self._tracers_bug or first_line(error)
        elif isinstance(error, RuntimeError) and type(error).__name__ != "OutOfMemoryError":
            self._caught = self._caught or first_line(error)

    def restart(self) -> None:
        """Starts the trace afresh. Tensors that exist already are no part of it."""
        from memplan._native import _tracer

        _tracer.start(self._gpu, self._settings.routing == "worst", self._find_measurement, _installed_cudnn())
        self._follow_allocator()

    def _follow_allocator(self) -> None:
        """Only a script that is traced for one limit meets that limit while it runs."""
        from memplan._native import _tracer

        gpu, budget, plan = self._gpu, self._settings.budget, self.job.plan
        has_limit = self._follower and not plan and (self._settings.shows_shortages or self._settings.whole_run)
        limits = (gpu.total_memory, gpu.context, gpu.context_margin, budget) if has_limit else (1 << 58, 0, 0, None)
        on_shortage = self._follower.on_shortage if self._follower else None
        _tracer.follow_run(lambda: (self._allocator.current(), *limits), on_shortage)

    def _trace_again(self, settings: Settings, note: str) -> NoReturn:
        self.folder.again.write_bytes(encode_message(Retry(settings, note)))
        self._exit(0)

    def _begin(self, start: JobFolder | None) -> None:
        take_over(self._gpu)
        from memplan._worker import compiler
        from memplan._worker.device import cuda_memory, process_groups
        from memplan._worker.device.allocator_settings import AllocatorSettings
        from memplan._worker.device.training import Training
        from memplan._worker.whole_run.follower import Follower

        if isinstance(self.job.program, ScriptProgram):
            set_environment(self.job.program.environment)
        self._allocator = AllocatorSettings(self._settings.allocator, self._follow_allocator)
        self.training = Training(self._settings.steps, self._count_step, self._stop_early, self._note_error)
        is_planned = self.job.plan or self.job.survey or self.job.observes
        if isinstance(self.job.program, ScriptProgram):
            is_alone = not is_planned and not self.job.rank
            self._follower = Follower(self.training, self._settings, is_alone, self._trace_again)
        self.restart()
        self._read_cache()
        cuda_memory.install(self._gpu, self._allocator.current, self._allocator.set)
        compiler.begin(self._reason_to_run_eagerly(), self._settings.outcome)
        # The warm worker still has the libraries of earlier jobs, which this job's report must not name.
        wanted = {name.partition(".")[0] for name in self.job.caller.modules} if self.job.caller else set()
        self._left_over = adapters.imported_libraries() - wanted
        view = sandbox.enter(self.folder, start)
        self._progress = os.open(self.folder.progress, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        adapters.guard_files(view)
        missing_packages.install()
        self._faults.watch()
        self._guard_children(view)
        self._collectives = process_groups.install(self._peers, self._settings.routing == "worst")
        if self.job.rank:
            process_groups.become_rank(self.job.rank)
        if self.job.observes:
            from memplan._worker.proof.observer import Observer

            self._observer = Observer()
        self._prepare_executor()

    def _reason_to_run_eagerly(self) -> str:
        plan, survey = self.job.plan, self.job.survey
        if (plan and not (plan.compiled or plan.script_compiles)) or (
            survey and not (survey.compiles or survey.script_compiles)
        ):
            return "the plan is for the eager program"
        return "--eager was given" if self._settings.eager else ""

    def _guard_children(self, view: sandbox.View) -> None:
        from memplan._native import _tracer
        from memplan._worker.children import spawning

        def note_escape(command: str) -> None:
            _tracer.assume_of("These commands ignore PYTHONPATH, so they saw no GPU and count as using none", command)

        os.register_at_fork(after_in_child=lambda: _tracer.close(children.USES_GPU))
        children.reach_python_children(self.folder, self._process, view.resolve, lambda c: note_escape(printable(c)))
        spawning.install(self.folder, self.job.rank)

    def _prepare_executor(self) -> None:
        if self.job.survey:
            from memplan._worker.programs.survey import Surveyor

            self.executor = self._surveyor = Surveyor(self.job.survey, self.job.rank.world_size if self.job.rank else 1)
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
        found = self._measured.get(call)
        if not found and call.startswith("aten::"):
            self._unmeasured.append(call)
        elif not found and self.job.measures:
            found = self._measure_now(call)
        return (found.first, found.steady, found.seconds) if found else None

    def _measure_now(self, call: str) -> Measurement | None:
        """Nothing else gives a compiled kernel's results, so the trace cannot go on until it is measured."""
        from memplan._worker.device.extensions import loaded_files

        assert self._channel
        self._channel.send(MeasureCall(call, None, loaded_files()))
        answer: CallMeasured | Problem = self._channel.receive(CallMeasured | Problem)
        return answer.measurement if isinstance(answer, CallMeasured) else None

    def _count_step(self) -> None:
        os.write(self._progress, b".")
        if self._follower:
            self._follower.end_step()

    def _stop_early(self) -> NoReturn:
        self._was_stopped = True
        if self._follower:
            self._follower.note_stop()
        self.finish()

    def _check_evidence(self, trace: _core.Trace) -> None:
        """Fails unless the trace shows the training that a real run would do."""
        from memplan._worker.device.allocator_settings import obstacle_to_arena

        self._faults.settle_all()
        subject, plan = self.job.subject, self.job.plan
        allocator = plan.allocator if plan and self._settings.allocator is None else self._allocator.current()
        if allocator == ARENA and (obstacle := obstacle_to_arena()):
            self._fail(obstacle)
        if self._tracers_bug:
            self._fail(Unsupported(f"{subject} caught an error of memplan's tracer, and went on: {self._tracers_bug}"))
        if self._caught and not self.training.steps and self.training.has_optimizer:
            self._fail(ScriptFailed(f"{subject} caught an error, and finished no training step: {self._caught}"))
        if self.training.backward_passes and not any(trace.op_counts.values()):
            self._fail(Unsupported(f"{subject} trained on the CPU alone: have it select the cuda device"))

    def _final_trace(self) -> _core.Trace:
        from memplan._native import _tracer
        from memplan._worker import compiler
        from memplan._worker.device import paged_memory

        self.training.label_everything()
        run = self._follower and self._follower.summary(self._was_stopped, printable(self._allocator.current()))
        notes = self._allocator.assumptions()
        # A report says this in its first line, and a plan has only its assumptions.
        if self._was_stopped and self._follower and self.job.observes:
            notes.append(f"The script was stopped after {self.training.steps} steps; --steps all runs it to its end.")
        trace = _core.Trace.decode(_tracer.snapshot())
        self._check_evidence(trace)
        # A script that only starts another may end before that one gets to the GPU.
        for command in stragglers.wait_for(0 if self.training.steps else _STRAGGLER_SECONDS):
            notes.append(printable(f"This was still running at the end, and is taken to use no GPU: {command[:200]}"))
        if self._caught:
            notes.append(printable(f"A real run is taken to meet this error too, and to catch it: {self._caught}"))
        if not any(trace.op_counts.values()):
            notes.append("The script put nothing on the GPU: check that it selects the cuda device.")
        elif not self.training.steps:
            notes.append("No training step was seen, so this covers only what the script did run.")
        if self._collectives.largest_group > 1:
            notes.append("Other ranks are taken to hold the same values, and collectives to take no time.")
        eager_because = printable(compiler.state.eager_because) if compiler.state.was_asked else ""
        if eager_because:
            notes.append(
                "torch.compile is ignored: this is the eager figure, and a compiled run may take less or more."
            )
        libraries = adapters.versions_of(adapters.imported_libraries() - self._left_over)
        trace.assumptions = [*notes, *trace.assumptions, *paged_memory.assumptions(), *adapters.untested(libraries)]
        communicators = self._collectives.communicators(self.job.rank.node_size if self.job.rank else 1)
        update_properties(
            trace,
            allocator=printable(self._allocator.current()),
            communicators=len(communicators),
            communicator_uses=communicators,
            adapters=libraries,
            eager_because=eager_because,
            other_outcomes=" ".join(compiler.state.other_outcomes),
            paged=paged_memory.peak(),
            run=run,
        )
        return trace

    def finish(self) -> NoReturn:
        if os.getpid() == self._process:
            from memplan._worker import compiler

            trace = self._final_trace()
            findings = TraceFindings(
                unmeasured=self._unmeasured,
                libraries=_installed_modules(),
                survey=self._surveyor.result() if self._surveyor else None,
                parallel_survey=self.parallel_survey,
                observations=self._observer.result(not self._was_stopped) if self._observer else None,
                has_peers=self._collectives.largest_group > 1,
                compiles=compiler.state.was_asked and not compiler.state.eager_because,
            )
            self.folder.findings.write_bytes(encode_message(findings))
            # The trace takes its name only once it is whole.
            self.folder.payload.write_bytes(trace.encode())
            self.folder.payload.replace(self.folder.trace)
        self._exit(0)

    def hand_over(self, launch: Launch) -> NoReturn:
        """Ends this run with no trace. memplan goes on to trace what `launch` describes."""
        if launch.words and self.training.backward_passes:
            self._fail(Unsupported(f"{self.job.subject} trains, and then starts {launch.launcher}: trace each alone"))
        self.folder.launch.write_bytes(encode_message(launch))
        self._exit(0)

    def _fail(self, error: MemplanError, details: str = "") -> NoReturn:
        if os.getpid() == self._process:
            if self._follower:
                self._follower.check_failure()
            self._faults.record(error, details)
        else:
            print(details, end="", file=sys.stderr)
        self._exit(1)

    def _exit(self, status: int) -> NoReturn:
        # sys.exit would not do: the script could catch it, and tearing down torch takes long.
        try:
            atexit._run_exitfuncs()
            open_files.flush()
        finally:
            os._exit(status)
