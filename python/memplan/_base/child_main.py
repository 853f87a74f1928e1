"""Where each Child starts: python -m memplan._base.child_main MODULE SOCKET [ARGUMENTS...]"""

from __future__ import annotations

import faulthandler
import importlib
import os
import select
import signal
import socket
import sys
import threading

from memplan._base.processes import Channel


def _end_with_parent(connection: socket.socket) -> None:
    """Kills this process group when the socket closes, which it does even if memplan is killed outright."""
    hangup = select.poll()
    hangup.register(connection, select.POLLRDHUP)
    hangup.poll()
    os.killpg(0, signal.SIGKILL)


def _main() -> None:
    module, descriptor, *arguments = sys.argv[1:]
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    worker = importlib.import_module(module)
    # Some things can be done only while a process has one thread.
    getattr(worker, "before_threads", lambda: None)()
    threading.Thread(target=_end_with_parent, args=(connection,), daemon=True).start()
    faulthandler.enable(all_threads=False)
    worker.main(Channel(connection), *arguments)


if __name__ == "__main__":
    _main()
