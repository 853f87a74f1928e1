"""The worker that reads a snapshot, under limits that grow with the file."""

from __future__ import annotations

import gc
import os
import resource
from pathlib import Path

from memplan._process import Channel
from memplan._snapshots.reading import to_trace, unpickle
from memplan.errors import BadInput


def _limit(kind: int, value: int) -> None:
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if soft == resource.RLIM_INFINITY else min(value, soft), hard))


def main(channel: Channel, source: str, output: str, device: str) -> None:
    size = os.path.getsize(source)
    _limit(resource.RLIMIT_AS, (768 << 20) + 24 * size)
    _limit(resource.RLIMIT_CPU, 5 + size // 4_000_000)
    _limit(resource.RLIMIT_CORE, 0)
    # The collector would scan millions of new dicts again and again, and nothing here is garbage.
    gc.disable()
    error = None
    try:
        with open(source, "rb") as file:
            snapshot = unpickle(file)
        Path(output).write_bytes(to_trace(snapshot, int(device) if device else None).encode())
    except BadInput as refusal:
        error = str(refusal)
    except MemoryError:
        error = "it needs far more memory than a snapshot of its size does"
    channel.send(error)
    os._exit(0)
