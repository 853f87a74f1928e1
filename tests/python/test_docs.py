import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from memplan._cli.main import app

PAGES = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
EXAMPLES = [example for page in PAGES for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs(example):
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


TEXT = "".join(page.read_text() for page in (*PAGES, PAGES[0].parents[1] / "README.md"))
COMMANDS = re.findall(
    r"^memplan ([a-z]+ [^\[\n]*)$", "".join(re.findall(r"```sh\n(.*?)```", TEXT, re.DOTALL)), re.MULTILINE
)


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_line_parses(line):
    name, *arguments = shlex.split(line, comments=True)
    assert typer.main.get_command(app).commands[name].make_context(name, arguments).params


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            headings = [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-")
                for each in re.findall(r"^#+ (.*)", text, re.MULTILINE)
            ]
            assert not anchor or anchor in headings, f"{page.name}: {target}#{anchor}"
