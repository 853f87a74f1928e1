"""Finds layouts over many GPUs, and exports them as other frameworks' settings."""
