"""torch.multiprocessing.spawn, whose children are usually the ranks of a distributed run."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch.multiprocessing

from memplan._base.patching import Function, replace, wrap
from memplan._base.processes import encode_message
from memplan._formats.job import Rank
from memplan._formats.job_folder import JobFolder
from memplan._formats.messages import Spawning
from memplan._native import _tracer


class _Finished:
    """Stands for the ProcessContext of children that have ended."""

    processes: Sequence[object] = ()

    def join(self, *_: Any, **__: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []


def _run_here(function: Function, index: int, arguments: Sequence[Any]) -> None:
    try:
        function(index, *arguments)
    except SystemExit as request:
        if request.code not in (None, 0):
            raise


def install(folder: JobFolder, rank: Rank | None) -> None:
    # spawn() calls this function.
    @wrap(sys.modules["torch.multiprocessing.spawn"], "start_processes")
    def start_processes(
        start: Function, fn: Function, args: Any = (), nprocs: int = 1, join: bool = True, *rest: Any, **options: Any
    ) -> Any:
        if rank:
            _run_here(fn, rank.number % min(rank.node_size, rank.world_size), args)
        elif nprocs == 1:
            _tracer.assume("The one process that the script spawns was traced; --world-size gives it more GPUs.")
            _run_here(fn, 0, args)
        else:
            # They may be helpers that never touch the GPU. If one does, memplan finds this note beside the refusal.
            folder.spawning.write_bytes(encode_message(Spawning(nprocs)))
            context = start(fn, args, nprocs, join, *rest, **options)
            if join:
                folder.spawning.unlink()
            return context
        return None if join else _Finished()

    replace(torch.multiprocessing, start_processes=start_processes)
