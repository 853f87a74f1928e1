"""Lets the jobs that share a GPU start together, and be timed one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

# A benchmark replaces it.
alone: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
