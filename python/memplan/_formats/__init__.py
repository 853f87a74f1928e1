"""The typed values that are saved in files or sent between processes. Each is declared once, here.

The declarations are the checks too: `codec` reads a value through them, and `schemas` makes JSON Schemas of them.
A released file must always open, so a new field needs a default, and no field may be renamed or removed.
"""
