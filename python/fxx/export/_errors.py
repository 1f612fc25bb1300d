"""The exceptions and warnings of export."""


class ExportError(RuntimeError):
    """The model cannot be exported. The message has the cause, the line and a way out."""

    __module__ = "fxx.export"
    _is_branch_on_data = False


class InputError(RuntimeError, ValueError):
    """A call does not fit what the program was exported with."""

    __module__ = "fxx.export"


class ArchiveError(RuntimeError, ValueError):
    """A file cannot be loaded. The message names it, and gives the cause."""

    __module__ = "fxx.export"


class DroppedEffectWarning(UserWarning):
    """The model changed Python state in a way that the exported program will not repeat."""

    __module__ = "fxx.export"


def add_context(error: BaseException, context: str) -> None:
    """Make `error` say which node it came from, without changing its type."""
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error}\n{context}",)
    else:
        error.add_note(context)
