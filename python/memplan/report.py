"""A prediction, and the reasons for it."""

from memplan._formats.common import VERDICTS
from memplan._reports.report import Report

__all__ = ["VERDICTS", "Report"]
