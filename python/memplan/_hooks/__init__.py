"""Hooks on real runs."""
