"""From a snapshot's pickle to a Trace. Run this under limits: a pickle can ask for any amount of memory and time."""

from __future__ import annotations

import pickle
from typing import IO, Any, NoReturn

from memplan._base.allocator_settings import EXPANDABLE
from memplan._base.errors import BadInput
from memplan._base.sizes import format_size
from memplan._base.sources import describe_recorded
from memplan._base.text import printable
from memplan._formats.codec import JsonObject
from memplan._formats.trace_properties import update_properties
from memplan._native import _core

_MAX_DEVICES = 1024
_UNLIMITED = 1 << 59


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise BadInput(f"it refers to {printable(f'{module}.{name}'[:100])}, and a snapshot holds plain data only")


def unpickle(file: IO[bytes]) -> object:
    try:
        return _PlainData(file).load()
    except (BadInput, MemoryError):
        raise
    except Exception as error:
        raise BadInput(f"its pickle is cut off or damaged ({printable(str(error)[:100])})") from None


def _list(value: object, name: str) -> list[Any]:
    if value is not None and not isinstance(value, list | tuple):
        raise BadInput(f"its '{name}' is not a list")
    return value if isinstance(value, list) else list(value or ())


def _by_device(snapshot: JsonObject) -> dict[int, tuple[list[Any], list[Any]]]:
    """The history and the segments of each device that has any."""
    histories = _list(snapshot.get("device_traces"), "device_traces")
    if len(histories) > _MAX_DEVICES:
        raise BadInput(f"its 'device_traces' has more than {_MAX_DEVICES} devices")
    devices: dict[int, tuple[list[Any], list[Any]]] = {
        device: (_list(entries, "device_traces[]"), []) for device, entries in enumerate(histories) if entries
    }
    for segment in _list(snapshot.get("segments"), "segments"):
        device = segment.get("device", 0) if isinstance(segment, dict) else None
        if type(device) is not int or not 0 <= device < _MAX_DEVICES:
            raise BadInput("a segment is not a dict with a device number")
        devices.setdefault(device, ([], []))[1].append(segment)
    return devices


def _in_effect(recorded: JsonObject, text: str) -> str:
    """`text` is only the last that was set, and torch lists the values in effect beside it."""
    split, threshold, divisions = map(
        recorded.get, ("max_split_size", "garbage_collection_threshold", "roundup_power2_divisions")
    )
    values: dict[str, object] = {
        "expandable_segments": recorded.get("expandable_segments") is True,
        "max_split_size_mb": split >> 20 if type(split) is int and 0 < split < _UNLIMITED else 0,
        "garbage_collection_threshold": threshold if type(threshold) is float else 0,
    }
    if isinstance(divisions, dict) and any(each for each in divisions.values() if type(each) is int):
        pairs = (f"{size}:{each}" for size, each in divisions.items() if type(size) is str and type(each) is int)
        values["roundup_power2_divisions"] = f"[{','.join(pairs)}]"
    added = (f"{key}:{value}" for key, value in values.items() if value and key not in text)
    return ",".join(filter(None, (text, *added)))


def _settings(snapshot: JsonObject, entries: list[Any], segments: list[Any]) -> tuple[str, list[str]]:
    recorded = snapshot.get("allocator_settings")
    text = recorded.get("PYTORCH_CUDA_ALLOC_CONF") if isinstance(recorded, dict) else None
    notes = []
    if isinstance(recorded, dict) and isinstance(text, str) and (text := _in_effect(recorded, text)).isprintable():
        try:
            _core.check_allocator(text)
            return text, []
        except BadInput as error:
            notes.append(f"The snapshot's allocator settings were not used: {error}.")
    # A run with expandable segments maps pages from its start, so the first entries are enough to tell.
    grows = any(isinstance(entry, dict) and entry.get("action") == "segment_map" for entry in entries[:10_000])
    if grows or any(segment.get("is_expandable") is True for segment in segments):
        return EXPANDABLE, notes
    return "", notes or ["The snapshot does not name its allocator settings, so they are taken to be the defaults."]


def _replayed_peak(trace: _core.Trace, settings: str) -> int:
    return int(_core.replay(trace, _core.Scenario(settings, _UNLIMITED, 0, 0, None))["reserved"])


def _device_trace(snapshot: JsonObject, entries: list[Any], segments: list[Any]) -> _core.Trace:
    settings, notes = _settings(snapshot, entries, segments)
    trace = _core.read_snapshot(entries, segments, settings, describe_recorded)
    unexplained = 0
    placement = _core.recorded_placement(trace)
    inherits = placement is not None and placement.inherited_allocations > 0
    if not entries:
        notes.append(
            "The snapshot has no history, so it shows one moment and not the peak: call "
            "torch.cuda.memory._record_memory_history() when the run starts."
        )
    elif inherits:
        notes.append("The history starts in the middle of the run, so an earlier peak may have been higher.")
    failures = sum(entry.get("action") == "oom" for entry in entries)
    if survived := failures - _core.recorded_crisis(trace)["failed"]:
        times = f"{survived:,} times" if survived > 1 else "once"
        notes.append(f"The run ran out of memory {times} and went on, as cuDNN or a search for a batch size does.")
    if inherits and not segments:
        notes.append("Blocks that outlive the whole history are missing, so every figure is a lower bound.")
        unexplained = _UNLIMITED
    elif (real := _core.recorded_crisis(trace)["peak_reserved"]) > (modelled := _replayed_peak(trace, settings)):
        notes.append(
            f"The real run reserved {format_size(real)}, and its replay only {format_size(modelled)}. It may have used "
            "private pools or settings that the snapshot does not show."
        )
        unexplained = min(real - modelled, _UNLIMITED)
    # The reader leaves these two marks, which are not saved.
    if "unknown_actions" in trace.properties:
        notes.append("Some entries of the history are of a kind that this release does not know, and were skipped.")
    if "has_stacks" in trace.properties:
        notes.append("Steps, phases and categories are inferred from the snapshot's stacks.")
    else:
        notes.append("The snapshot has no stacks, so no line can be named and no leak can be told from its steps.")
    update_properties(trace, allocator=settings, unexplained=unexplained)
    trace.assumptions = notes
    return trace


def _urgency(trace: _core.Trace) -> tuple[int, int]:
    crisis = _core.recorded_crisis(trace)
    return crisis["failed"], max(crisis["peak_reserved"], crisis["peak_live"])


def to_trace(snapshot: object, device: int | None) -> _core.Trace:
    """With no `device`, it takes the one that ran out of memory, or else the fullest."""
    if isinstance(snapshot, list):
        snapshot = {"segments": snapshot}
    if not isinstance(snapshot, dict) or not {"segments", "device_traces"} & snapshot.keys():
        raise BadInput("it is a pickle, but has neither 'segments' nor 'device_traces'")
    devices = _by_device(snapshot)
    if not devices:
        raise BadInput("it is empty: call torch.cuda.memory._record_memory_history() before the run allocates")
    choices = ", ".join(map(str, sorted(devices)))
    if device is not None and device not in devices:
        raise BadInput(f"it has nothing for device {device}, only for {choices}")
    traces = {number: _device_trace(snapshot, *devices[number]) for number in devices if device in (None, number)}
    chosen = max(traces, key=lambda number: _urgency(traces[number]))
    trace = traces[chosen]
    if len(traces) > 1:
        trace.assumptions = [f"Of devices {choices}, this is {chosen}; --device picks another.", *trace.assumptions]
    return trace
