"""Each folder includes only what docs/architecture.md allows it."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_USE = {
    "core": set(),
    "memory": {"core"},
    "ops": {"core"},
    "ops/probe": {"core", "ops", "LibTorch"},
    "tracer": {"core", "ops", "ops/probe", "LibTorch"},
    "meta_tensor": {"core", "memory", "ops", "ops/probe", "tracer", "LibTorch"},
    "tape": {"core", "ops/probe", "tracer", "LibTorch"},
    "planner": {"core", "memory", "ops"},
    "planner/single_gpu": {"core", "memory", "ops", "planner"},
    "planner/parallel": {"core", "memory", "ops", "planner"},
    "runtime": {"core", "memory"},
}


def owner(path):
    top = path.partition("/")[0]
    nested = (folder for folder in MAY_USE if "/" in folder and path.startswith(folder + "/"))
    return next(nested, "LibTorch" if top in ("ATen", "c10", "torch") else top)


@pytest.mark.parametrize("folder", MAY_USE)
def test_a_folder_s_includes(folder):
    files = [
        file
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".h", ".cpp") and owner(str(file.relative_to(ROOT))) == folder
    ]
    used = {owner(path) for file in files for path in re.findall(r'#include ["<](\w+/.+)[">]', file.read_text())}
    assert files
    assert used - {folder, "sys"} <= MAY_USE[folder]
