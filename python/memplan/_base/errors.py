"""The errors that memplan raises."""


class MemplanError(RuntimeError):
    """The base of them all."""


class BadInput(MemplanError, ValueError):
    """A file, name or setting that cannot be understood. The message names the cause."""


class Unsupported(MemplanError):
    """A valid program that memplan cannot predict. The message gives the remedy."""


class ScriptFailed(MemplanError):
    """The traced script or step raised an exception, or its process died."""


class OutOfMemory(MemplanError):
    """A device, a pool or an arena of `memplan.runtime` has no room for a request."""


class DoesNotFit(MemplanError):
    """No plan fits the budget. The message gives the least that one needs, and what takes it."""
