"""PyTorch's program capture, rebuilt in C++."""

# This comes first: it loads libtorch, and checks that the extension can be linked to it.
import fxx._torch_check  # noqa: F401

# isort: split
from fxx import export
from fxx._C import Graph, Node
from fxx.graph_module import GraphModule

__all__ = ["Graph", "GraphModule", "Node", "export"]
