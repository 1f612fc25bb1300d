"""Transformations and analyses of graphs. They work on traced and on exported ones."""

from fxx.passes import (
    graph_manipulation,
    operator_support,
    pass_manager,
    shape_prop,
    split_module,
    tools_common,
)
from fxx.passes.constant_folding import fold_constants
from fxx.passes.conv_batch_norm import fold_batch_norm
from fxx.passes.dialect.common.cse_pass import eliminate_common_subexpressions
from fxx.passes.infra.pass_base import PassBase, PassResult
from fxx.passes.infra.pass_manager import PassManager

__all__ = [
    "PassBase",
    "PassManager",
    "PassResult",
    "eliminate_common_subexpressions",
    "fold_batch_norm",
    "fold_constants",
    "graph_manipulation",
    "operator_support",
    "pass_manager",
    "shape_prop",
    "split_module",
    "tools_common",
]
