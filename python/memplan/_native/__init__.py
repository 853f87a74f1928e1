"""The compiled modules: `_core` (replay and planners) and `_runtime` need no torch, and `_tracer` links to it."""
