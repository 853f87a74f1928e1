"""Worker processes that never outlive memplan."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, Self

# With the GPUs hidden, a machine that has one traces as any other does. Newer torch releases put
# Triton kernels in place of a few ATen ones, and those would replace the tracer's.
TRACER_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TORCH_DISABLE_NATIVE_JIT": "1"}


class Channel:
    """JSON messages, one to a line. Each side waits for an answer before it sends again."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._lines = connection.makefile("rb")

    def send(self, message: Any) -> None:
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        """Raises EOFError once the other side has gone."""
        with contextlib.suppress(ConnectionError):
            if (line := self._lines.readline()).endswith(b"\n"):
                return json.loads(line)
        raise EOFError

    def is_ready(self, seconds: float) -> bool:
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def close(self) -> None:
        self._lines.close()
        self.connection.close()


class Worker:
    """Runs `memplan._worker.<role>` in a process group of its own, which ends when this does."""

    def __init__(self, role: str, *arguments: str, environment: Mapping[str, str], quiet: bool = False) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                # -P: a file in the user's folder must not stand in for one of memplan's imports.
                [sys.executable, "-P", "-m", "memplan._worker", role, str(theirs.fileno()), *arguments],
                env={**os.environ, **environment},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                stdout=subprocess.DEVNULL if quiet else None,
                stderr=subprocess.DEVNULL if quiet else None,
            )
        self.channel = Channel(ours)

    def wait(self, seconds: float | None) -> int | None:
        """The exit status, or None if it is still running."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def close(self) -> None:
        if self.channel.connection.fileno() == -1:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
