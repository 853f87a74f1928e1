"""python -m memplan._worker ROLE SOCKET [ARGUMENTS...]"""

from __future__ import annotations

import faulthandler
import importlib
import os
import select
import signal
import socket
import sys
import threading

from memplan._process import Channel


def _end_with_parent(connection: socket.socket) -> None:
    """Covers the case in which memplan itself is killed outright."""
    hangup = select.poll()
    hangup.register(connection, select.POLLRDHUP)
    hangup.poll()
    os.killpg(0, signal.SIGKILL)


def _main() -> None:
    role, descriptor, *arguments = sys.argv[1:]
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    threading.Thread(target=_end_with_parent, args=(connection,), daemon=True).start()
    faulthandler.enable(all_threads=False)
    importlib.import_module(f"memplan._worker.{role}").main(Channel(connection), *arguments)


_main()
