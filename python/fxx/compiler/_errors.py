"""The exceptions and warnings of compile."""


class CompileError(RuntimeError):
    """The call does not fit one graph. The message has the cause, the line and a way out."""

    __module__ = "fxx.compiler"


class EagerWarning(UserWarning):
    """A compiled function runs eagerly, or without its backend, for a reason outside its code."""

    __module__ = "fxx.compiler"


class Abort(BaseException):
    """Unwinds the frames of a capture. The program's `except Exception` lets it pass."""


class FailedSpeculation(RuntimeError):
    """A graph was captured for other sizes. The engine then tries another."""


class NeedsRealTensors(RuntimeError):
    """A backend tried to trace through a node that must run in Python."""
