"""`fxx.compile` and its companions, under the names that `torch.compiler` gives them."""

from fxx.compiler._compile import CompiledFunction, CompiledModule, compile, reset
from fxx.compiler._errors import CompileError, EagerWarning
from fxx.compiler._explain import Explanation, explain
from fxx.compiler._install import install, uninstall
from fxx.compiler._marks import allow_in_graph, disable, is_compiling, mark_dynamic, mark_static

__all__ = [
    "CompileError",
    "CompiledFunction",
    "CompiledModule",
    "EagerWarning",
    "Explanation",
    "allow_in_graph",
    "compile",
    "disable",
    "explain",
    "install",
    "is_compiling",
    "mark_dynamic",
    "mark_static",
    "reset",
    "uninstall",
]
