"""PyTorch's program capture, rebuilt in C++."""

# This comes first: it loads libtorch, and checks that the extension can be linked to it.
from fxx import (
    _torch_check,  # noqa: F401  # isort: split
    export,
)
from fxx._C import Graph, Node
from fxx.graph_module import GraphModule

__all__ = ["Graph", "GraphModule", "Node", "export"]
