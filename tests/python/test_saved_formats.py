"""What each format version saved still opens, whole."""

import json
import os
import shutil
from pathlib import Path

import pytest
from memplan import Layouts, Plan

FOLDERS = sorted((Path(__file__).parents[1] / "data").glob("format_*"))
pytestmark = pytest.mark.parametrize("saved", FOLDERS, ids=lambda folder: folder.name)


def read(path):
    return json.loads(Path(path).read_text())


def assert_holds(now, then):
    """A later release may add fields."""
    if isinstance(then, dict):
        for key in then.keys() - {"format"}:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def test_a_trace_replays_to_its_report(saved, memplan_cli):
    now, then = memplan_cli("replay", saved / "run.trace").report, read(saved / "report.json")
    assert then.keys() <= now.keys()
    assert_holds(now, {key: then[key] for key in ("steps", "peak", "breakdown", "largest", "ops")})
    Path("now.json").write_text(json.dumps(now))
    assert memplan_cli("diff", saved / "report.json", "now.json").report["passed"]


def test_a_plan_still_fits_its_script(saved, memplan_cli):
    plan = Plan.load(saved / "plan.json").to_dict()
    assert_holds(plan, read(saved / "plan.json"))
    assert (
        memplan_cli("trace", "--plan", saved / "plan.json", saved / "train.py").report["peak_reserved"]
        <= plan["budget"]
    )


def test_layouts_load(saved):
    assert_holds(Layouts.load(saved / "layouts.json").to_dict(), read(saved / "layouts.json"))


@pytest.mark.parametrize("source", ["footprints.sqlite", "cache.json"])
def test_a_cache_and_its_export_keep_every_measurement_and_profile(saved, memplan_cli, source):
    if source == "cache.json":
        memplan_cli("cache", "import", saved / source, json_report=False)
    else:
        shutil.copy(saved / source, os.environ["MEMPLAN_CACHE_DIR"])
    memplan_cli("cache", "export", "now.json", json_report=False)
    assert_holds(read("now.json"), read(saved / "cache.json"))
