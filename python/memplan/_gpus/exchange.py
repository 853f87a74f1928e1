"""Exports the cache as JSON, and imports that on another machine."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from memplan._base.errors import BadInput
from memplan._formats import codec
from memplan._formats.measurements import CacheExport, ExportedMeasurement, Measurement, Platform
from memplan._gpus.cache import Cache
from memplan._native import _core


def export_cache(cache: Cache, path: Path) -> int:
    """Returns how many measurements it wrote."""
    entries = [
        ExportedMeasurement(**dataclasses.asdict(platform), call=call, **dataclasses.asdict(measurement))
        for platform in cache.platforms()
        for call, measurement in cache.read(platform).items()
    ]
    codec.save(path, CacheExport(profiles=cache.profiles(), measurements=entries))
    return len(entries)


def import_cache(cache: Cache, path: Path) -> int:
    """Adds every measurement and profile in the file, or none of them if one is invalid."""
    exported, entries = codec.load(path, CacheExport), []
    for number, entry in enumerate(exported.measurements, 1):
        try:
            _core.check_call(entry.call)
            _core.check_footprint(entry.first)
            _core.check_footprint(entry.steady)
        except BadInput as error:
            raise BadInput(f"{path}, measurement {number}: {error}") from None
        platform = Platform(entry.gpu, entry.torch, entry.cuda, entry.cudnn)
        entries.append((platform, entry.call, Measurement(entry.first, entry.steady, entry.seconds)))
    cache.store(entries, exported.profiles)
    return len(entries)
