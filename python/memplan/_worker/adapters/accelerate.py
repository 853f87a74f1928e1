"""Accelerate: it runs as it is. `_torch/launchers.py` follows its launcher."""

TESTED = "1.15"
