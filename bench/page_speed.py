"""How a page of a million events responds in Chromium: python bench/page_speed.py"""

from __future__ import annotations

import shutil
import tempfile
import time
from pathlib import Path

from memplan._tracing.configs import read_config, trace_config
from memplan._tracing.settings import parse_settings
from playwright.sync_api import sync_playwright

AFTER_A_FRAME = "requestAnimationFrame(() => setTimeout(done))"
ACTIONS = {
    "zooming": "Plotly.relayout(document.querySelector('.chart'), {'xaxis.range[0]': 9e5, 'xaxis.range[1]': 9.5e5})",
    "picking": "const m = document.querySelector('.moment'); m.value = 92e4; m.dispatchEvent(new Event('change'))",
}

if __name__ == "__main__":
    config = str(Path(__file__).with_name("configs") / "llama_70b.json")
    settings = parse_settings("h100", None, "", 40)
    report = trace_config(read_config(config, checkpointing=True), settings, 1, 1024).report(settings)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report.save_html(file := Path(folder, "page.html"))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-ready]")
        print(f"{page.evaluate('DATA.runs[0].events'):,} events, {file.stat().st_size >> 20} MiB")
        print(f"opening: {time.perf_counter() - start:.2f} s")
        for name, action in ACTIONS.items():
            start = time.perf_counter()
            page.evaluate(f"async () => {{ {action}; await new Promise(done => {AFTER_A_FRAME}); }}")
            print(f"{name}: {time.perf_counter() - start:.2f} s")
