"""Measured footprints and GPU profiles, kept in SQLite in the user's cache folder."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from memplan._base.errors import BadInput, MemplanError
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.measurements import Measurement, Platform

FORMAT = 1
# A trace leaves this file among its compiled graphs if they are not to be kept.
COMPILER_WAS_TIMED = "timed"
_WAIT_SECONDS = 60
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_TABLES = (
    """measurements (
        gpu TEXT NOT NULL, torch TEXT NOT NULL, cuda TEXT NOT NULL, cudnn TEXT NOT NULL,
        call TEXT NOT NULL, first TEXT NOT NULL, steady TEXT NOT NULL, seconds REAL NOT NULL,
        PRIMARY KEY (gpu, torch, cuda, cudnn, call)
    )""",
    "profiles (gpu TEXT PRIMARY KEY, fields TEXT NOT NULL)",
)
_ON_PLATFORM = "gpu = ? AND torch = ? AND cuda = ? AND cudnn = ?"

T = TypeVar("T")


def cache_folder() -> Path:
    if folder := os.environ.get("MEMPLAN_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "memplan")


def compiler_folder() -> Path:
    """Where traces keep the graphs that torch.compile made."""
    return cache_folder().absolute() / "compiled" / metadata.version("memplan")


class Cache:
    """Each operation is one transaction on its own connection, so processes and forks can share the file."""

    def __init__(self) -> None:
        self.path = cache_folder().absolute() / "footprints.sqlite"

    def _attempt(self, action: Callable[[sqlite3.Connection], T], writes: bool) -> T:
        if writes:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        source = self.path if writes or self.path.exists() else ":memory:"
        with contextlib.closing(sqlite3.connect(source, timeout=_WAIT_SECONDS, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            version = database.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise BadInput(f"{self.path} has format {version}, from a newer release: upgrade memplan")
            for table in _TABLES if version == 0 else ():
                database.execute(f"CREATE {'' if writes else 'TEMP'} TABLE IF NOT EXISTS {table}")
            if version == 0 and writes:
                database.execute(f"PRAGMA user_version = {FORMAT}")
            result = action(database)
            database.execute("COMMIT")
            return result

    def _run(self, action: Callable[[sqlite3.Connection], T], writes: bool = False) -> T:
        try:
            try:
                return self._attempt(action, writes)
            except sqlite3.DatabaseError as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _DAMAGED:
                    raise
            self._set_aside()
            return self._attempt(action, writes)
        except (sqlite3.Error, OSError) as error:
            raise MemplanError(f"cannot use the cache {self.path}: {error}. MEMPLAN_CACHE_DIR names another") from error

    def _set_aside(self) -> None:
        aside = self.path.with_name(f"{self.path.name}.damaged-{time.time_ns()}")
        # Another process may have set it aside already.
        with contextlib.suppress(FileNotFoundError):
            self.path.rename(aside)
            print(f"memplan: the cache was damaged, and is set aside as {aside}", file=sys.stderr)

    def platforms(self) -> dict[Platform, int]:
        """How many measurements each platform has, the largest first."""
        query = "SELECT gpu, torch, cuda, cudnn, COUNT(*) FROM measurements GROUP BY 1, 2, 3, 4 ORDER BY 5 DESC"
        return {Platform(*row[:4]): row[4] for row in self._run(lambda database: database.execute(query).fetchall())}

    def read(self, platform: Platform) -> dict[str, Measurement]:
        query = f"SELECT call, first, steady, seconds FROM measurements WHERE {_ON_PLATFORM} ORDER BY call"
        rows = self._run(lambda database: database.execute(query, dataclasses.astuple(platform)).fetchall())
        return {row[0]: Measurement(*row[1:]) for row in rows}

    def profiles(self) -> list[GpuProfile]:
        rows = self._run(lambda database: database.execute("SELECT fields FROM profiles ORDER BY gpu").fetchall())
        try:
            return [GpuProfile.from_json(json.loads(fields)) for (fields,) in rows]
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{self.path} holds a damaged profile ({error}): run `memplan cache clear`") from None

    def store(self, entries: Iterable[tuple[Platform, str, Measurement]], profiles: Iterable[GpuProfile] = ()) -> None:
        rows = [
            (*dataclasses.astuple(platform), call, *dataclasses.astuple(found)) for platform, call, found in entries
        ]
        cards = [(gpu.device_name, json.dumps(dataclasses.asdict(gpu))) for gpu in profiles]

        def insert(database: sqlite3.Connection) -> None:
            database.executemany("INSERT OR REPLACE INTO measurements VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            database.executemany("INSERT OR REPLACE INTO profiles VALUES (?, ?)", cards)

        self._run(insert, writes=True)

    def clear(self) -> int:
        """Returns how many measurements there were."""

        def delete(database: sqlite3.Connection) -> int:
            database.execute("DELETE FROM profiles")
            return database.execute("DELETE FROM measurements").rowcount

        shutil.rmtree(compiler_folder().parent, ignore_errors=True)
        return self._run(delete, writes=True)

    def closest_platform(self, wanted: Platform) -> Platform | None:
        """The platform whose measurements hold for `wanted`. A CPU build takes any CUDA build's of its release."""
        for platform in self.platforms():
            if (platform if wanted.cuda else dataclasses.replace(platform, cuda="", cudnn="")) == wanted:
                return platform
        return None
