"""Lets the jobs that share a GPU start together, and be timed one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

# A benchmark replaces both. A host's speed drifts, so it gives each job several turns.
rounds = 2
alone: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
