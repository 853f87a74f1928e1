"""Writes the JSON Schema of each public file: python -m memplan._formats.schemas docs/schemas"""

from __future__ import annotations

import sys
from pathlib import Path

import msgspec

from memplan._base.files import write_json
from memplan._formats.codec import Document, JsonObject
from memplan._formats.explanation import Explanation
from memplan._formats.layouts import LayoutsData
from memplan._formats.measurements import CacheExport
from memplan._formats.plan import PlanData, Verification
from memplan._formats.report import Comparison, MaximumReport, ReportData, Sweep

DOCUMENTS: dict[str, type[Document]] = {
    "report": ReportData,
    "max": MaximumReport,
    "sweep": Sweep,
    "diff": Comparison,
    "explanation": Explanation,
    "plan": PlanData,
    "verification": Verification,
    "layouts": LayoutsData,
    "cache": CacheExport,
}


def schema_of(kind: type[Document]) -> JsonObject:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(kind)}


if __name__ == "__main__":
    for name, document in DOCUMENTS.items():
        write_json(Path(sys.argv[1], f"{name}.json"), schema_of(document))
