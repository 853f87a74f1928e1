"""Traces a script that is written for torchrun: one rank of each kind, each in a worker of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from memplan._job import Job
from memplan._process import TRACER_ENVIRONMENT, Worker
from memplan._run_script import check_script
from memplan._settings import Settings
from memplan._trace_script import Traced
from memplan._world import World, assume_nccl
from memplan.errors import BadInput, MemplanError
from memplan.report import VERDICTS, Report

_MOST_TRACED = 64
_PROGRESS_SECONDS = 30


@dataclasses.dataclass
class _Rank:
    job: Job
    worker: Worker
    leads: bool  # whether the ranks that it meets are traced too
    awaits: tuple[str, int] | None = None  # a message, and its sender


class _Switchboard:
    """Starts ranks as they turn out to be needed, and carries the integers that they send each other."""

    def __init__(self, start: Callable[[int], tuple[Job, Worker]], tell: Callable[[str], None]) -> None:
        self._start, self._tell = start, tell
        self._queue: dict[int, bool] = {}
        self._running: dict[int, _Rank] = {}
        self._messages: dict[str, str] = {}
        self.traced: dict[int, Traced] = {}
        self.left_out: set[int] = set()

    def _want(self, rank: int, leads: bool) -> None:
        known = {*self._queue, *self._running, *self.traced}
        if rank not in known and len(known) >= _MOST_TRACED:
            self.left_out.add(rank)
        elif rank not in known:
            self._queue[rank] = leads

    def _hear(self, number: int, rank: _Rank) -> None:
        try:
            kind, *details = rank.worker.channel.receive()
        except EOFError:
            self._retire(number)
            return
        if kind == "collect":
            rank.awaits = details[0], details[1]
            self._want(details[1], leads=False)
            return
        if kind == "post":
            self._messages[details[0]] = details[1]
        elif rank.leads:
            self._want(details[0], leads=True)
        self._answer(rank, "")

    @staticmethod
    def _answer(rank: _Rank, message: str) -> None:
        rank.awaits = None
        with contextlib.suppress(ConnectionError):
            rank.worker.channel.send(message)

    def _retire(self, number: int) -> None:
        rank = self._running.pop(number)
        status = rank.worker.wait(None) or 0
        rank.worker.close()
        try:
            self.traced[number] = Traced.collect(rank.job, status)
        except MemplanError as error:
            raise type(error)(f"rank {number}: {error}") from None

    def _advance(self) -> None:
        for rank in self._running.values():
            if rank.awaits and (rank.awaits[0] in self._messages or rank.awaits[1] not in self._running | self._queue):
                self._answer(rank, self._messages.get(rank.awaits[0], ""))
        while self._queue and sum(not rank.awaits for rank in self._running.values()) < min(os.cpu_count() or 1, 4):
            number = next(iter(self._queue))
            self._running[number] = _Rank(*self._start(number), self._queue.pop(number))
        if self._running and all(rank.awaits for rank in self._running.values()):
            self._answer(next(iter(self._running.values())), "")

    def run(self, ranks: Sequence[int], leads: bool) -> None:
        for rank in ranks:
            self._want(rank, leads)
        told = time.monotonic()
        self._advance()
        while self._running:
            sockets = {rank.worker.channel.connection: number for number, rank in self._running.items()}
            for ready in select.select(list(sockets), [], [], 0.2)[0]:
                self._hear(sockets[ready], self._running[sockets[ready]])
            # A data loader's process may keep the socket open after its rank has ended.
            for number in [number for number, rank in self._running.items() if rank.worker.wait(0) is not None]:
                self._retire(number)
            self._advance()
            if time.monotonic() - told > _PROGRESS_SECONDS:
                self._tell(f"tracing: {len(self.traced)} ranks done, {len(self._running) + len(self._queue)} to go")
                told = time.monotonic()


def _worst(traced: dict[int, Traced], settings: Settings, world: World, note: str) -> Report:
    reports = {}
    for rank, each in sorted(traced.items()):
        assume_nccl(each.trace, world)
        each.trace.assumptions = [note, *each.trace.assumptions]
        reports[rank] = each.report(settings)
    fields = {rank: report.to_dict() for rank, report in reports.items()}
    worst = max(fields, key=lambda rank: (VERDICTS.index(fields[rank]["verdict"]), fields[rank]["peak"]["reserved"]))
    keys = ("verdict", "peak_allocated", "peak_reserved", "peak_requested")
    rows: list[dict[str, Any]] = [{"rank": rank} | {key: each[key] for key in keys} for rank, each in fields.items()]
    return reports[worst]._with(world_size=world.size, rank=worst, ranks=rows)


def trace_ranks(
    script: Path,
    arguments: Sequence[str],
    settings: Settings,
    world: World,
    chosen: Sequence[int],
    tell: Callable[[str], None],
) -> Report:
    """The report of the worst rank."""
    check_script(script)
    if not all(0 <= rank < world.size for rank in chosen):
        raise BadInput(f"--rank must be from 0 to {world.size - 1}")
    first = chosen[0] if chosen else 0
    with contextlib.ExitStack() as stack:

        def start(rank: int) -> tuple[Job, Worker]:
            place, quiet = (rank, world.size, world.node_size), rank != first
            job = stack.enter_context(Job.create(settings, argv=[str(script), *arguments], rank=place, quiet=quiet))
            worker = Worker("script", str(job.folder), environment=TRACER_ENVIRONMENT, quiet=quiet)
            return job, stack.enter_context(worker)

        board = _Switchboard(start, tell)
        board.run(chosen or [0], leads=not chosen)
        if not chosen and len(board.traced) < world.size:
            # Rank 0 does more than the others, and the last may have the short end of a split.
            spare = next(rank for rank in range(world.size) if rank not in board.traced)
            board.run([spare if len(board.traced) > 1 else world.size - 1], leads=False)
    names = ", ".join(map(str, sorted(board.traced)))
    note = f"Of {world.size} ranks, these were traced: {names}."
    if len(board.traced) < world.size:
        note += " Each of the others is taken to be like one of them; --rank names the ones to trace."
    if board.left_out:
        note += f" The limit of {_MOST_TRACED} left out some that may differ, from rank {min(board.left_out)} on."
    return _worst(board.traced, settings, world, note)
