"""The errors that memplan raises."""

from memplan._base.errors import BadInput, DoesNotFit, MemplanError, OutOfMemory, ScriptFailed, Unsupported

__all__ = ["BadInput", "DoesNotFit", "MemplanError", "OutOfMemory", "ScriptFailed", "Unsupported"]

# Tracebacks and pickles should give the public name.
for _name in __all__:
    globals()[_name].__module__ = __name__
