"""The JSON file in which measurements travel between machines."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from memplan import _core
from memplan._cache import FORMAT, Cache, Measurement, Platform
from memplan._files import read_limited, write_atomically
from memplan._gpu_profile import GpuProfile
from memplan.errors import BadInput

_MAX_BYTES = 256 << 20
_LISTS = ("profiles", "measurements")
_TEXT_FIELDS = ("gpu", "torch", "cuda", "cudnn", "call", "first", "steady")


def export_cache(cache: Cache, path: Path) -> int:
    entries = [
        {**dataclasses.asdict(platform), "call": call, **dataclasses.asdict(measurement)}
        for platform in cache.platforms()
        for call, measurement in cache.read(platform).items()
    ]
    profiles = [dataclasses.asdict(gpu) for gpu in cache.profiles()]
    document = {"format": FORMAT, "profiles": profiles, "measurements": entries}
    write_atomically(path, json.dumps(document, indent=1).encode())
    return len(entries)


def _checked(entry: object) -> tuple[Platform, str, Measurement]:
    if not isinstance(entry, dict):
        raise BadInput("expected an object")
    for field in _TEXT_FIELDS:
        if not isinstance(entry.get(field), str) or not entry[field].isprintable():
            raise BadInput(f"'{field}' must be one line of text")
    seconds = entry.get("seconds")
    if not isinstance(seconds, int | float) or not 0 <= seconds < 1e9:
        raise BadInput("'seconds' must be a number, 0 or more")
    gpu, torch, cuda, cudnn, call, first, steady = (entry[field] for field in _TEXT_FIELDS)
    _core.check_call(call)
    _core.check_footprint(first)
    _core.check_footprint(steady)
    return Platform(gpu, torch, cuda, cudnn), call, Measurement(first, steady, seconds)


def import_cache(cache: Cache, path: Path) -> int:
    """Adds every measurement and profile in the file, or none."""
    data = read_limited(path, _MAX_BYTES)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict) or not all(isinstance(document.get(key), list) for key in _LISTS):
        raise BadInput(f"{path} was not written by `memplan cache export`")
    if document.get("format") != FORMAT:
        raise BadInput(f"{path} has format {document.get('format')!r}, which this release does not know")
    entries = []
    for number, entry in enumerate(document["measurements"], 1):
        try:
            entries.append(_checked(entry))
        except BadInput as error:
            raise BadInput(f"{path}, measurement {number}: {error}") from None
    try:
        profiles = [GpuProfile.from_json(fields) for fields in document["profiles"]]
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    cache.store(entries, profiles)
    return len(entries)
