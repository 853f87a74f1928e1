"""The messages that pass between memplan and its child processes while those run."""

from __future__ import annotations

import enum
from typing import TypeAlias

from msgspec import Struct

from memplan._base.errors import BadInput, DoesNotFit, MemplanError, OutOfMemory, ScriptFailed, Unsupported
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.measurements import Measurement, Platform

_ERRORS = {kind.__name__: kind for kind in (BadInput, DoesNotFit, OutOfMemory, ScriptFailed, Unsupported)}


class Role(enum.StrEnum):
    """The kinds of worker, by the module that each one runs."""

    TRACER = "memplan._worker.once"
    WARM_TRACER = "memplan._worker.server"
    PROBE = "memplan._worker.on_gpu.probe"
    GPU_PROFILE = "memplan._worker.on_gpu.gpu_profile"
    VERIFIER = "memplan._worker.on_gpu.verification"


class Problem(Struct, frozen=True, tag=True):
    """An error, on its way to the process that will raise it."""

    message: str
    kind: str = MemplanError.__name__

    @staticmethod
    def of(error: MemplanError) -> Problem:
        known = (kind.__name__ for kind in type(error).__mro__ if kind.__name__ in _ERRORS)
        return Problem(str(error), next(known, MemplanError.__name__))

    def as_error(self) -> MemplanError:
        return _ERRORS.get(self.kind, MemplanError)(self.message)


class RunJob(Struct, frozen=True):
    """To the warm worker, which answers with JobEnded."""

    folder: str


class JobEnded(Struct, frozen=True):
    status: int  # of the process that ran it


class Spawning(Struct, frozen=True):
    """In a job's folder: the script has started this many processes with torch.multiprocessing.spawn."""

    processes: int


class ProbeReady(Struct, frozen=True, tag=True):
    """The probe's first message, unless it has a Problem."""

    platform: Platform


class MeasureCall(Struct, frozen=True):
    """To the probe, or from a trace that needs it. The answer is CallMeasured or a Problem."""

    call: str
    compare_on: GpuProfile | None  # the GPU whose rules the results are held against
    files: dict[str, str] = {}  # the compiled files to load first, each with its module's name if it is a module


class CallMeasured(Struct, frozen=True, tag=True):
    measurement: Measurement
    surprised: bool  # a result has other sizes or strides than the rules give


class CardMeasured(Struct, frozen=True, tag=True):
    """Its context still includes what other processes hold."""

    gpu: GpuProfile


class ReadSnapshot(Struct, frozen=True):
    """To the process that converts a snapshot to a trace. It answers with None or a Problem."""

    source: str
    output: str
    device: int | None


class Meet(Struct, frozen=True, tag=True):
    """From a traced rank: it exchanges tensors with that rank, which should be traced too."""

    rank: int


class Post(Struct, frozen=True, tag=True):
    """From a traced rank: integers for another. They are empty if the sender does not know them."""

    route: str
    data: bytes


class Collect(Struct, frozen=True, tag=True):
    """From a traced rank: it waits for what `sender` posts on that route."""

    route: str
    sender: int


class Delivery(Struct, frozen=True):
    """The answer to each of a rank's messages. It has data only for Collect."""

    data: bytes = b""


FromRank: TypeAlias = Meet | Post | Collect
