"""Saves what a search is given, and runs the search again from that file, with no torch and no script.

MEMPLAN_SAVE_SURVEY=survey.json memplan plan ...
python -m memplan._planning.saved_survey survey.json
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from memplan._base.errors import MemplanError
from memplan._formats import codec
from memplan._formats.gpu_profile import GpuProfile
from memplan._formats.plan import PlanData
from memplan._formats.survey import SavedSurvey, Survey
from memplan._native import _core
from memplan._planning.limits import Limits
from memplan._planning.solutions import with_solution
from memplan._planning.validator import check_against_survey


def save_if_asked(trace: _core.Trace, survey: Survey, gpu: GpuProfile, limits: Limits, target: int) -> None:
    """It is called before each search, so that the file holds the one that failed, or else the last."""
    if path := os.environ.get("MEMPLAN_SAVE_SURVEY"):
        saved = SavedSurvey(
            gpu=gpu, exact=limits.exact, target=target, host_budget=limits.host, survey=survey, trace=trace.encode()
        )
        codec.save(Path(path), saved)


def search_again(saved: SavedSurvey) -> _core.Solution:
    """The fastest solution within the target, or else the leanest. The validator checks it."""
    search = _core.Planner(_core.Trace.decode(saved.trace), saved.survey, saved.gpu, saved.exact)
    solution = search.fastest(saved.target, saved.host_budget) or search.leanest(saved.host_budget)
    check_against_survey(with_solution(PlanData.blank(), solution), saved.survey, search.leaves_gradients_alone)
    return solution


if __name__ == "__main__":
    try:
        print(json.dumps(search_again(codec.load(Path(sys.argv[1]), SavedSurvey)), indent=2, default=sorted))
    except MemplanError as error:
        sys.exit(f"memplan: error: {error}")
