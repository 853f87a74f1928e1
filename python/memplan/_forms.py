"""Checks JSON against a form: a tuple lists alternatives, and {str: ...} is a table with any keys."""

from __future__ import annotations

from typing import Any

from memplan.errors import BadInput

SIZE = range(1 << 60)
NUMBER = (int, float)


def _fault(value: Any, form: Any, path: str) -> str | None:
    """The path of the first part that does not have the form."""
    if isinstance(form, tuple):
        faults = [_fault(value, each, path) for each in form]
        return None if None in faults else faults[-1]
    if isinstance(form, dict) and isinstance(value, dict):
        forms = dict.fromkeys(value, form[str]) if str in form else form
        return next(
            filter(None, (_fault(value.get(key, ...), each, f"{path}.{key}") for key, each in forms.items())), None
        )
    if isinstance(form, list) and isinstance(value, list):
        return next(filter(None, (_fault(item, form[0], f"{path}[{i}]") for i, item in enumerate(value))), None)
    if isinstance(form, range):
        return None if type(value) is int and value in form else path
    matches = (
        type(value) is form if isinstance(form, type) else value is form or (isinstance(form, str) and value == form)
    )
    return None if matches and (not isinstance(value, int | float) or abs(value) < 1e19) else path


def require_form(value: Any, form: Any, name: str) -> None:
    if fault := _fault(value, form, name):
        raise BadInput(f"{fault[:200]!a} is missing or has an impossible value")
