"""Tags for the nodes that a capture makes. The state is PyTorch's, so either library sees them."""

from torch.fx.traceback import (
    NodeSource,
    NodeSourceAction,
    annotate,
    annotate_fn,
    format_stack,
    get_current_meta,
    has_preserved_node_meta,
    preserve_node_meta,
    set_current_meta,
    set_stack_trace,
)

__all__ = [
    "NodeSource",
    "NodeSourceAction",
    "annotate",
    "annotate_fn",
    "format_stack",
    "get_current_meta",
    "has_preserved_node_meta",
    "preserve_node_meta",
    "set_current_meta",
    "set_stack_trace",
]
