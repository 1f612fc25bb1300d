"""Cuts a graph into the parts that a backend can run, and the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from fxx import _C
from fxx.graph_module import GraphModule
from fxx.node import Node
from fxx.passes.operator_support import OperatorSupportBase
from fxx.passes.tools_common import CALLABLE_NODE_OPS, get_node_target
from fxx.passes.utils.fuser_utils import fuse_by_partitions

__all__ = ["CapabilityBasedPartitioner", "Partition"]

_NEVER_COMPUTE = ("torch.ops.aten.view", "_operator.getitem")


class Partition:
    def __init__(
        self,
        id: int | None = None,
        nodes: Iterable[Node] | None = None,
        node_orders: Iterable[int] | None = None,
    ) -> None:
        self.id = id
        self.nodes: dict[Node, int | None] = dict.fromkeys(nodes or ())
        if node_orders is not None:
            self.nodes = dict(zip(self.nodes, node_orders, strict=True))

    def __repr__(self) -> str:
        return str(self.nodes)

    def add_node(self, node: Node, node_order: int | None = None) -> None:
        self.nodes[node] = node_order

    def remove_node(self, node: Node) -> None:
        del self.nodes[node]

    def size(self) -> int:
        return len(self.nodes)


class CapabilityBasedPartitioner:
    """Finds the fewest partitions that keep the order of writes, random draws and modes.

    Args:
        allows_single_node_partition: also keep a partition with fewer than two calls that compute.
        non_compute_ops: the names, as from `get_node_target`, of calls that do not count for that.
        allowed_single_node_partition_ops: the names of calls that are worth a partition alone.
        skip_horizontal_fusion: join only nodes of which one reads another.
    """

    def __init__(
        self,
        graph_module: GraphModule,
        operator_support: OperatorSupportBase,
        allows_single_node_partition: bool = False,
        non_compute_ops: Sequence[str] | None = None,
        allowed_single_node_partition_ops: Sequence[str] | None = None,
        skip_horizontal_fusion: bool = False,
    ) -> None:
        self.graph_module = graph_module
        self.operator_support = operator_support
        self.allows_single_node_partition = allows_single_node_partition
        self.non_compute_ops = non_compute_ops or []
        self.allowed_single_node_partition_ops = allowed_single_node_partition_ops or []
        self.skip_horizontal_fusion = skip_horizontal_fusion

    def propose_partitions(self) -> list[Partition]:
        """The last in the graph comes first. The graph is left as it is."""
        module, submodules = self.graph_module, dict(self.graph_module.named_modules())
        supported = [
            node
            for node in module.graph.nodes
            if node.op not in ("placeholder", "output")
            and self.operator_support.is_node_supported(submodules, node)
        ]
        effects = _C.Effects(module.graph, module)
        groups = effects.group(supported, self.skip_horizontal_fusion)

        def is_worth_a_call(group: list[Node]) -> bool:
            work = 0
            for node in (node for node in group if node.op in CALLABLE_NODE_OPS):
                name = get_node_target(submodules, node)
                work += name not in _NEVER_COMPUTE and name not in self.non_compute_ops
                work += name in self.allowed_single_node_partition_ops
                if work > 1:
                    break
            return work > 1

        kept = groups if self.allows_single_node_partition else filter(is_worth_a_call, groups)
        return [Partition(number, group) for number, group in enumerate(kept)]

    def fuse_partitions(self, partitions: list[Partition], prefix: str = "fused_") -> GraphModule:
        """Replace each partition by a call of a new submodule, in the module itself."""
        return fuse_by_partitions(self.graph_module, [each.nodes for each in partitions], prefix)

    def remove_bookend_non_compute_ops(self, partitions: list[Partition]) -> None:
        """Take out the `non_compute_ops` that come before or after all of a partition's work."""

        def peel(nodes: list[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
            inner: dict[Node, None] = {}
            for node in nodes:
                name = get_node_target({}, node) if node.op == "call_function" else None
                if name not in self.non_compute_ops or any(n in inner for n in neighbours(node)):
                    inner[node] = None
            return list(inner)

        for partition in partitions:
            nodes = peel(sorted(partition.nodes), lambda node: node.all_input_nodes)
            nodes = peel(nodes[::-1], lambda node: node.users)
            partition.nodes = {node: partition.nodes[node] for node in reversed(nodes)}

    def partition_and_fuse(self, prefix: str = "fused_") -> GraphModule:
        return self.fuse_partitions(self.propose_partitions(), prefix)
