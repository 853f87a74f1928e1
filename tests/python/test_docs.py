"""The manual's examples run, and print what it shows.

To rewrite stale outputs, run this in one process and then read the diff:

    MEMPLAN_REFRESH_DOCS=1 pytest tests/python/test_docs.py
"""

import re
import shlex
import subprocess
import sys

import manual
import pytest
import typer
from memplan._cli.main import app


def shell_sessions():
    """A page's commands share a folder. Those that take a model's config need transformers, so they run apart."""
    for page in manual.PAGES:
        for from_config in (False, True):
            if commands_of(page, from_config):
                marks = [pytest.mark.libraries] if from_config else []
                yield pytest.param(page, from_config, marks=marks, id=page.stem + "-config" * from_config)


def needs_libraries(example):
    return "examples/llama" in example.source or "config.json" in example.source


def commands_of(page, from_config):
    return [each for each in manual.shell_examples(page) if needs_libraries(each) == from_config]


@pytest.mark.parametrize(("page", "from_config"), list(shell_sessions()))
def test_commands_print_what_is_shown(page, from_config, tmp_path):
    examples = commands_of(page, from_config)
    manual.check(page, examples, manual.run_in_shell(examples, tmp_path))


@pytest.mark.parametrize(
    ("page", "index"),
    [
        pytest.param(page, index, id=f"{page.stem}-{index}")
        for page in manual.PAGES
        for index in range(len(manual.python_examples(page)))
    ],
)
def test_a_python_example_runs(page, index):
    example = manual.python_examples(page)[index]
    environment = None if example.shown is None else manual.neutral_environment()
    call = [sys.executable, "-c", example.source]
    done = subprocess.run(call, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    if example.shown is not None:
        manual.check(page, [example], [done.stdout])


def test_a_stale_output_fails_until_it_is_refreshed(tmp_path, monkeypatch):
    monkeypatch.delenv("MEMPLAN_REFRESH_DOCS", raising=False)
    page = tmp_path / "page.md"
    text = "```console\n$ printf 'peak 2 GiB\\nhidden\\nlimit 9 GiB\\nmore\\n'; false\n{}$ echo $?\n1\n```\n"
    page.write_text(text.format("peak 1 GiB\n...\nlimit 8 GiB\n...\n"))
    examples = manual.shell_examples(page)
    outputs = manual.run_in_shell(examples, tmp_path)
    with pytest.raises(AssertionError, match="peak 2 GiB"):
        manual.check(page, examples, outputs)

    monkeypatch.setenv("MEMPLAN_REFRESH_DOCS", "1")
    manual.check(page, examples, outputs)
    assert page.read_text() == text.format("peak 2 GiB\n...\nlimit 9 GiB\n...\n")


# A ```sh block needs a GPU or the reader's own files, so its commands are only parsed.
TEXT = "".join(page.read_text() for page in manual.PAGES)
COMMANDS = re.findall(
    r"^memplan ([a-z]+ [^\[\n]*)$", "".join(re.findall(r"```sh\n(.*?)```", TEXT, re.DOTALL)), re.MULTILINE
)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_line_parses(line):
    name, *arguments = shlex.split(line, comments=True)
    assert typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{target}#{anchor}"
