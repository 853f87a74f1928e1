"""One HTML file that needs no network. Everything from the traced program reaches it as data, never as markup."""

from __future__ import annotations

import base64
import html
import json
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from memplan._base.files import write_atomically
from memplan._formats.codec import JsonObject
from memplan._reports.pictures.run import Run

_SEGMENTS_SHOWN = 100


def _data(title: str, run: Run) -> JsonObject:
    """What page.js draws one run from."""
    told, segments = run.chronicle(), run.segments_at_peak()
    shown = [
        [
            each["bytes"],
            each["stream"],
            [[b["address"] - each["address"], b["size"], b["site"]] for b in each["blocks"]],
        ]
        for each in sorted(segments, key=lambda each: -each["bytes"])[:_SEGMENTS_SHOWN]
    ]
    return {
        "title": title,
        "limit": run.limit,
        "events": told["events"],
        "steps": told["steps"],
        "reserved": told["reserved"],
        "categories": told["categories"],
        "sites": told["sites"],
        "texts": [text.removeprefix(os.getcwd() + os.sep) for text in told["texts"]],
        "blocks": base64.b64encode(told["blocks"]).decode(),
        "segments": shown,
        "segmentCount": len(segments),
    }


def render_page(text: str, runs: Mapping[str, Run]) -> str:
    from plotly.offline import get_plotlyjs

    data = json.dumps({"text": text, "runs": [_data(title, run) for title, run in runs.items()]}).replace(
        "<", "\\u003c"
    )
    own = resources.files(__package__)
    scripts = [get_plotlyjs(), f"const DATA = {data};", own.joinpath("page.js").read_text("utf-8")]
    return (
        own.joinpath("page.html")
        .read_text("utf-8")
        .replace("<!-- scripts -->", "".join(f"<script>{each}</script>" for each in scripts))
    )


def write_page(path: Path, text: str, runs: Mapping[str, Run]) -> None:
    write_atomically(path, render_page(text, runs).encode())


def framed(page: str) -> str:
    """For a notebook, whose own page it must not touch."""
    style = "width:100%;height:900px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
