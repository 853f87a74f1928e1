"""Starts workers that trace a script, a step, a config or ranks, and searches over sizes."""
