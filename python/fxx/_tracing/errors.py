"""Why a program cannot be traced, and where."""

from __future__ import annotations

import linecache
import sys
import types

from fxx._authors import is_users_file


class TraceError(ValueError, RuntimeError):
    """The program cannot be traced. The message has the cause, the line and a way out."""

    __module__ = "fxx.proxy"


class UnknownMemberError(TraceError, NameError):
    """It is a NameError in torch.fx."""


class ArgumentError(TraceError, NotImplementedError):
    """It is a NotImplementedError in torch.fx."""


_EXAMPLES = "If it depends only on sizes, pass example_inputs to symbolic_trace."
_WRAP = "move this code into a function marked with fxx.wrap."
_REASONS: dict[str, tuple[str, str]] = {
    "branch": (
        "symbolically traced variables cannot be used as inputs to control flow",
        f"{_EXAMPLES} Otherwise use torch.where, or {_WRAP}",
    ),
    "iterate": (
        "this Proxy object cannot be iterated or unpacked with * or **, as its length is unknown",
        f"{_EXAMPLES} Otherwise index it, or {_WRAP}",
    ),
    "number": (
        "this needs the value of a Proxy as a plain Python object",
        f"{_EXAMPLES} Otherwise {_WRAP}",
    ),
    "text": (
        "this looks into a string that shows a Proxy, whose value is unknown",
        f"{_EXAMPLES} Otherwise {_WRAP}",
    ),
    "clock": (
        "the graph depends on the time that this reads, and would repeat it on every call",
        "Pass the time in as an input, or read it in a function marked with fxx.wrap.",
    ),
    "iterator": (
        "the graph depends on the item that this takes, and would repeat it on every call",
        "Pass the item in as an input, or keep a position in a buffer.",
    ),
    "channel": (
        "the graph depends on what this receives, and would repeat it on every call",
        "Pass it in as an input, or read it in a function marked with fxx.wrap.",
    ),
    "array": (
        "the graph depends on the array that this updates, and cannot repeat the update",
        "Keep such state in a buffer, and update that in place, with copy_ or +=.",
    ),
    "check": (
        "whether this is raised depends on a Proxy",
        f"{_EXAMPLES} Otherwise state the condition with torch._assert.",
    ),
    "key": ("a dict that is an argument of a node has a Proxy as a key", "Use a list of pairs."),
    "argument": (
        "a node cannot take an argument of type: {}",
        f"Pass tensors, constants and containers of them, or {_WRAP}",
    ),
    "mutation": (
        "'{}' is a mutable operation, and check_mutable_operations is set",
        "Use the operation that returns a new tensor.",
    ),
    "module": (
        "this {} module is not installed as a submodule of the traced one",
        "Make it in __init__ and assign it to an attribute, or put it into an nn.ModuleList.",
    ),
    "parameter": (
        "this parameter is not a member of the traced module",
        "Make it in __init__ and assign it to an attribute, or pass it in as an input.",
    ),
    "state": (
        "the model assigns to {}, which it also reads, and a graph cannot repeat that",
        "Keep such state in a buffer, and update that in place, with copy_ or +=.",
    ),
    "history": (
        "the model changes {}, which it also reads, and a graph cannot repeat that",
        "Keep such state in a buffer, or pass it in as an input and return it.",
    ),
    "saved": (
        "the model sets hooks for saved tensors, and a graph cannot repeat that",
        f"Set them around the call of the traced module, or {_WRAP}",
    ),
    "leaf": (
        "the model assigns to {}, but that module runs only when the graph does",
        "Set it before tracing, or call the layer's function from torch.nn.functional.",
    ),
    "hook": (
        "the model adds a hook in forward, which a graph cannot repeat",
        "Add it before tracing.",
    ),
    "length": (
        "the call takes more than a million steps",
        f"Trace the body of its loop instead, or {_WRAP}",
    ),
    "random": (
        "this draws a random number in Python, which the graph would repeat on every call",
        f"Draw it with torch.rand, or {_WRAP}",
    ),
}
_CLASSES: dict[str, type[TraceError]] = {
    "module": UnknownMemberError,
    "parameter": UnknownMemberError,
    "argument": ArgumentError,
}


def users_frame() -> types.FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def users_line() -> str:
    """As in `model.py:41 in Router.forward:  if x > 0:`."""
    frame = users_frame()
    file, number = frame.f_code.co_filename, frame.f_lineno
    return (
        f"{file}:{number} in {frame.f_code.co_qualname}:  {linecache.getline(file, number).strip()}"
    )


def refusal(reason: str, subject: str = "", line: str | None = None) -> TraceError:
    cause, remedy = _REASONS[reason]
    return _CLASSES.get(reason, TraceError)(
        f"{cause.format(subject)}\n  {line or users_line()}\n{remedy}"
    )
