"""Finds the manual's examples, runs them, and compares or refreshes the output that they show.

Two kinds of example show output: a `$ command` line in a ```console block, and a ```python block that a ```text block
follows directly. In shown output, a line of `...` stands for one or more lines.
"""

import dataclasses
import difflib
import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ELISION = "...\n"

CONSOLE = re.compile(r"^```console\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ (?P<source>.*)\n(?P<shown>(?:(?!\$ ).*\n)*)", re.MULTILINE)
PYTHON = re.compile(
    r"^```python\n(?P<source>(?:(?!```).*\n)*)```\n(?:\n```text\n(?P<shown>(?:(?!```).*\n)*)```$)?", re.MULTILINE
)


@dataclasses.dataclass(frozen=True)
class Example:
    source: str
    shown: str | None
    span: tuple[int, int]  # of the shown output, in the page's text

    @staticmethod
    def of(match):
        return Example(match["source"], match["shown"], match.span("shown"))


def shell_examples(page):
    text = page.read_text()
    return [Example.of(match) for block in CONSOLE.finditer(text) for match in COMMAND.finditer(text, *block.span(1))]


def python_examples(page):
    return [Example.of(match) for match in PYTHON.finditer(page.read_text())]


def neutral_environment():
    """With no GPU and no allocator setting, so that an example prints the same on every machine."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("PYTORCH_", "CUBLAS"))}
    return kept | {"CUDA_VISIBLE_DEVICES": ""}


def run_in_shell(examples, folder):
    """Runs the commands in order, as from the root of a checkout, and returns what each one printed."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("bench", "tests"):
        (folder / name).symlink_to(ROOT / name)
    functions = 'python() { "$PYTHON" "$@"; }; memplan() { "$PYTHON" -m memplan "$@"; }'
    environment, status, outputs = neutral_environment() | {"PYTHON": sys.executable}, 0, []
    for example in examples:
        # `(exit N)` lets an `echo $?` see the status of the command before it.
        script = f"set -o pipefail; {functions}; (exit {status}); {example.source}"
        done = subprocess.run(
            ["bash", "-c", script], cwd=folder, env=environment, input="", capture_output=True, text=True, check=False
        )
        status = done.returncode
        # 1 and 3 are verdicts. An example of an error shows it with 2>&1.
        is_expected = status in (0, 1, 3) or (status == 2 and "2>&1" in example.source)
        assert is_expected and "Traceback" not in done.stderr, f"$ {example.source}\n{done.stdout}{done.stderr}"
        outputs.append(done.stdout)
    return outputs


def matches(shown, printed):
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS | doctest.DONT_ACCEPT_TRUE_FOR_1)


def refreshed(shown, printed):
    """`printed`, with the same parts left out as in `shown`. Each part is found by its first and last lines."""
    lines, parts = printed.splitlines(keepends=True), re.split(r"(?m)^\.\.\.\n", shown)

    def most_like(line, start):
        def likeness(index):
            return difflib.SequenceMatcher(None, line, lines[index]).ratio()

        return max(range(start, len(lines)), key=likeness, default=len(lines))

    kept, end = [], 0
    for number, part in enumerate(parts):
        if not part and len(parts) > 1:
            kept.append("")
            continue
        own = part.splitlines(keepends=True)
        start = 0 if number == 0 else most_like(own[0], end)
        end = len(lines) if number == len(parts) - 1 else most_like(own[-1], start) + 1
        kept.append("".join(lines[start:end]))
    return ELISION.join(kept)


def check(page, examples, outputs):
    """Fails on a stale output. With MEMPLAN_REFRESH_DOCS set, it rewrites the page instead."""
    stale = [
        (each, printed) for each, printed in zip(examples, outputs, strict=True) if not matches(each.shown, printed)
    ]
    if stale and os.environ.get("MEMPLAN_REFRESH_DOCS"):
        text = page.read_text()
        for each, printed in reversed(stale):
            text = text[: each.span[0]] + refreshed(each.shown, printed) + text[each.span[1] :]
        page.write_text(text)
        return
    differences = [
        f"{page.name}: {each.source}\n"
        + "".join(difflib.ndiff(each.shown.splitlines(True), refreshed(each.shown, printed).splitlines(True)))
        for each, printed in stale
    ]
    assert not stale, "\n".join([*differences, "To refresh: MEMPLAN_REFRESH_DOCS=1 pytest tests/python/test_docs.py"])
