"""PyTorch's program capture, rebuilt in C++. `import fxx as fx` stands in for `torch.fx`."""

# This comes first: it loads libtorch, and checks that the extension can be linked to it.
import fxx._torch_check

# isort: split
import fxx._hooks
import fxx._viewer  # noqa: F401
from fxx import compiler, export, operator_schemas, passes, quantization, traceback
from fxx._cmake import cmake_prefix_path
from fxx._conversion import from_torch, to_torch
from fxx._lower import LoweredModule, lower
from fxx._symbolic_trace import PH, Tracer, symbolic_trace, wrap
from fxx.compiler import (
    allow_in_graph,
    compile,
    disable,
    explain,
    install,
    is_compiling,
    mark_dynamic,
    mark_static,
    reset,
    uninstall,
)
from fxx.graph import CodeGen, Graph
from fxx.graph_module import GraphModule
from fxx.interpreter import Interpreter, Transformer
from fxx.node import Node, has_side_effect, map_arg
from fxx.proxy import Proxy
from fxx.subgraph_rewriter import replace_pattern

__all__ = [
    "PH",
    "CodeGen",
    "Graph",
    "GraphModule",
    "Interpreter",
    "LoweredModule",
    "Node",
    "Proxy",
    "Tracer",
    "Transformer",
    "allow_in_graph",
    "cmake_prefix_path",
    "compile",
    "compiler",
    "disable",
    "explain",
    "export",
    "from_torch",
    "has_side_effect",
    "install",
    "is_compiling",
    "lower",
    "map_arg",
    "mark_dynamic",
    "mark_static",
    "operator_schemas",
    "passes",
    "quantization",
    "replace_pattern",
    "reset",
    "symbolic_trace",
    "to_torch",
    "traceback",
    "uninstall",
    "wrap",
]
