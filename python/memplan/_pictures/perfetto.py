"""A run in the JSON trace format that Perfetto opens: a slice for each op, and a counter for each category."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from memplan._pictures.run import Run


def to_perfetto(run: Run) -> bytes:
    told = run.chronicle()
    blocks, ops = (
        np.frombuffer(told[key]).reshape(-1, width).astype(np.int64) for key, width in (("blocks", 7), ("ops", 3))
    )
    # In microseconds: each event takes a moment, so that none hides another, and an op its time after its first event.
    lasts = np.full(told["events"] + 2, 0.01 if len(ops) else 1.0)
    durations = np.maximum(ops[:, 2] / 1e3, 1)
    np.add.at(lasts, ops[:, 0], durations)
    clock = np.cumsum(lasts) - lasts
    elapsed = np.cumsum(durations) - durations + ops[:, 0] * 0.01
    texts = told["texts"]
    rows: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "args": {"name": "memplan"}}]
    for site, start, duration in zip(ops[:, 1].tolist(), elapsed.tolist(), durations.tolist(), strict=True):
        phase, op, module, line, _ = told["sites"][site]
        details = {"module": texts[module], "line": texts[line]}
        rows.append(
            {
                "ph": "X",
                "tid": 1,
                "name": texts[op],
                "cat": phase,
                "ts": start,
                "dur": duration - 0.002,
                "args": details,
            }
        )
    series = {"reserved": told["reserved"], "limit": [(0, run.limit), (told["events"], run.limit)]}
    for number, name in enumerate(told["categories"]):
        own = blocks[blocks[:, 3] == number]
        events, changes = np.concatenate([own[:, 0], own[:, 1]]), np.concatenate([own[:, 2], -own[:, 2]])
        order = np.argsort(events, kind="stable")
        series[name] = list(zip(events[order].tolist(), np.cumsum(changes[order]).tolist(), strict=True))
    for name, points in series.items():
        rows += [{"ph": "C", "name": name, "ts": clock[event], "args": {"bytes": size}} for event, size in points]
    return json.dumps({"traceEvents": [row | {"pid": 1} for row in rows]}).encode()
