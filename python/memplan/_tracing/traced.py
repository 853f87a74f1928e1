"""The result of one traced run."""

from __future__ import annotations

import dataclasses
import os
import signal

from memplan._base.errors import ScriptFailed
from memplan._base.processes import decode_message
from memplan._formats.job import Settings, TraceFindings, TraceJob
from memplan._formats.job_folder import JobFolder
from memplan._formats.messages import Problem
from memplan._formats.plan import PlanData
from memplan._formats.trace_properties import properties_of, update_properties
from memplan._native import _core
from memplan._reports.prediction import build_report
from memplan._reports.report import Report

# Hiding the GPUs makes a machine that has one trace as any other does. Newer torch releases put Triton kernels in
# place of a few ATen ones, and those would replace the tracer's. With one hash seed, every run goes
# through a set of names in the same order.
TRACER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TORCH_DISABLE_NATIVE_JIT": "1",
    "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
}


@dataclasses.dataclass(frozen=True)
class Traced:
    trace: _core.Trace
    findings: TraceFindings

    @staticmethod
    def collect(job: TraceJob, folder: JobFolder, status: int) -> Traced:
        """Reads what a worker left when it ended with `status`. If it left no trace, this raises what went wrong."""
        if folder.trace.exists():
            findings = decode_message(folder.findings.read_bytes(), TraceFindings)
            return Traced(_core.Trace.decode(folder.trace.read_bytes()), findings)
        if folder.error.exists():
            raise decode_message(folder.error.read_bytes(), Problem).as_error()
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
        if plan is None:
            return build_report(self.trace, settings.gpu, self.allocator, settings.budget, settings.assumptions)
        cap = plan.cap if settings.budget in (None, plan.budget) else settings.budget
        if settings.allocator is None:
            update_properties(self.trace, allocator=plan.allocator)
        return build_report(self.trace, settings.gpu, self.allocator, cap, settings.assumptions, plan.predicted)
