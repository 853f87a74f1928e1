"""The child process that converts a snapshot to a trace, under limits on memory and time that grow with the file."""

from __future__ import annotations

import gc
import os
import resource
from pathlib import Path

from memplan._base.errors import BadInput
from memplan._base.processes import Channel
from memplan._formats.messages import Problem, ReadSnapshot
from memplan._reports.snapshots.reading import to_trace, unpickle


def _limit(kind: int, value: int) -> None:
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if soft == resource.RLIM_INFINITY else min(value, soft), hard))


def main(channel: Channel) -> None:
    request = channel.receive(ReadSnapshot)
    size = os.path.getsize(request.source)
    _limit(resource.RLIMIT_AS, (768 << 20) + 24 * size)
    _limit(resource.RLIMIT_CPU, 5 + size // 4_000_000)
    _limit(resource.RLIMIT_CORE, 0)
    # The collector would scan millions of new dicts again and again, and nothing here is garbage.
    gc.disable()
    error = None
    try:
        with open(request.source, "rb") as file:
            snapshot = unpickle(file)
        Path(request.output).write_bytes(to_trace(snapshot, request.device).encode())
    except BadInput as refusal:
        error = Problem.of(refusal)
    except MemoryError:
        error = Problem.of(BadInput("it needs far more memory than a snapshot of its size does"))
    channel.send(error)
    os._exit(0)
