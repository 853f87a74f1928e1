"""Runs a plan: on a GPU, on the CPU, or under the tracer."""
