"""The result of one traced run."""

from __future__ import annotations

import dataclasses
import os
import signal
from collections.abc import Sequence

from memplan._base.commands import Launch
from memplan._base.errors import MemplanError, ScriptFailed, Unsupported
from memplan._base.processes import decode_message
from memplan._base.text import printable
from memplan._formats.job import Settings, TraceFindings, TraceJob
from memplan._formats.job_folder import JobFolder
from memplan._formats.messages import Problem, Spawning
from memplan._formats.plan import PlanData
from memplan._formats.report import WrittenFile
from memplan._formats.trace_properties import properties_of, update_properties
from memplan._formats.views import Entered
from memplan._native import _core
from memplan._reports.prediction import build_report
from memplan._reports.report import Report
from memplan._tracing.changes import read_changes
from memplan._tracing.downloads import share_downloads
from memplan._tracing.written import list_written

# Hiding the GPUs makes a machine that has one trace as any other does. Newer torch releases put Triton kernels in
# place of a few ATen ones, and those would replace the tracer's. With one hash seed, every run goes through a set of
# names in the same order.
TRACER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_DISABLE_NATIVE_JIT": "1",
    "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
}
_MOST_FILES = 10_000
_LANDLOCK = (
    "This kernel gives no mount namespace, so native code and other programs may write no files, and do not see the "
    "script's. Their changes to permissions and times, and their writes in /dev/shm, are unguarded."
)
_PYTHON_ONLY = (
    "Neither a mount namespace nor Landlock guards this trace's files. Writes through Python went to a private view, "
    "but those of native code and of other programs are unguarded."
)


class SpawnsRanks(Unsupported):
    """The children of the script's torch.multiprocessing.spawn use the GPU."""

    def __init__(self, count: int) -> None:
        super().__init__(f"the script spawns {count} processes that use the GPU, and this command is for one")
        self.count = count


class Launched(Unsupported):
    """The program was stopped where it would start another, which is the one to trace."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(f"{launch.launcher} starts {launch.world_size} ranks, and this command is for one GPU")
        self.launch = launch


def _error_in(folder: JobFolder, status: int) -> MemplanError:
    error = decode_message(folder.error.read_bytes(), Problem).as_error()
    # A child that is refused kills the worker.
    if status == -signal.SIGKILL and isinstance(error, Unsupported) and folder.spawning.exists():
        return SpawnsRanks(decode_message(folder.spawning.read_bytes(), Spawning).processes)
    return error


@dataclasses.dataclass(frozen=True)
class Traced:
    trace: _core.Trace
    findings: TraceFindings
    files: Sequence[WrittenFile] = ()

    @staticmethod
    def collect(job: TraceJob, folder: JobFolder, status: int, keep_files: bool = False) -> Traced:
        """Reads what a worker left when it ended with `status`. If it left no trace, this raises what went wrong."""
        notes: list[str] = []
        # A run that fails keeps its downloads too.
        changes = share_downloads(folder, read_changes(folder), notes.append)
        if folder.error.exists():
            raise _error_in(folder, status)
        if folder.launch.exists():
            raise Launched(decode_message(folder.launch.read_bytes(), Launch))
        if folder.trace.exists():
            trace, files = _core.Trace.decode(folder.trace.read_bytes()), list_written(changes, keep_files)
            guard = next(event.guard for event in folder.events() if isinstance(event, Entered))
            if guard == "python" or (guard == "landlock" and files):
                notes.append(_PYTHON_ONLY if guard == "python" else _LANDLOCK)
            if len(files) > _MOST_FILES:
                notes.append(f"The script wrote {len(files):,} files, and only the first {_MOST_FILES:,} are listed.")
            trace.assumptions = [*trace.assumptions, *map(printable, notes)]
            return Traced(trace, decode_message(folder.findings.read_bytes(), TraceFindings), files[:_MOST_FILES])
        if status in (-signal.SIGSEGV, -signal.SIGBUS):
            raise ScriptFailed(
                f"{job.subject} crashed with {signal.Signals(-status).name}. A traced tensor has no data, so code that "
                "reads its data_ptr() crashes: wrap that code in torch.library.custom_op, with register_fake"
            )
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        raise ScriptFailed(f"{job.subject}'s process {ending} before the trace was complete")

    @property
    def allocator(self) -> str:
        """The allocator's settings in this run."""
        return properties_of(self.trace).allocator

    def report(self, settings: Settings, plan: PlanData | None = None) -> Report:
        """Under a plan, its allocator and its cap apply, unless the settings give others."""
        cap = settings.budget
        if plan is not None:
            cap = plan.cap if settings.budget in (None, plan.budget) else settings.budget
            if settings.allocator is None:
                update_properties(self.trace, allocator=plan.allocator)
        planned = plan.predicted if plan else None
        report = build_report(self.trace, settings.gpu, self.allocator, cap, settings.assumptions, planned)
        return report._with(files=list(self.files))
