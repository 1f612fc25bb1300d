"""A graph as the commands see it: one flat list of steps, each in its calls of modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils._dtype_abbrs import dtype_abbrs
from torch.utils._pytree import tree_leaves

from fxx._attributes import attribute_at, has_attribute
from fxx._viewer.flops import flops_of
from fxx._viewer.text import Source, source_of
from fxx.export import ExportedProgram
from fxx.graph import Graph
from fxx.graph_module import GraphModule
from fxx.node import Node

Kind = Literal["input", "state", "operator", "output"]


class Call(NamedTuple):
    """One call of a module, or a branch or loop body, which has the path of its module."""

    key: str
    path: str
    type: str
    label: str


@dataclass(eq=False)
class Step:
    node: Node
    name: str
    kind: Kind
    operator: str
    shape: str
    calls: tuple[Call, ...] = ()
    """From the outermost in, without the model itself."""
    inputs: list[Step] = field(default_factory=list)
    source: Source | None = None
    flops: int | None = 0

    @property
    def module(self) -> str:
        return self.calls[-1].path if self.calls else ""

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "operator": self.operator,
            "shape": self.shape,
            "module": self.module,
            "inputs": [step.name for step in self.inputs],
            "flops": self.flops,
            "source": self.source and self.source._asdict(),
        }


@dataclass
class Module:
    path: str
    type: str = ""
    """Empty for one that is never called, such as a `ModuleList`."""
    parameters: int = 0
    steps: list[Step] = field(default_factory=list)
    """With those of the modules that it calls."""

    @property
    def depth(self) -> int:
        return len(_lineage(self.path)) - 1

    @property
    def label(self) -> str:
        """For a row of a table, under that of its parent."""
        return "  " * self.depth + (self.path.rpartition(".")[2] or "(model)")

    @property
    def flops(self) -> int:
        return sum(step.flops or 0 for step in self.steps)


class Outline:
    def __init__(self, subject: ExportedProgram | Graph) -> None:
        self.steps: list[Step] = []
        self.has_bodies = False
        self._parameters: Mapping[str, Tensor] = {}
        self._paths: dict[str, str | None] = {}
        if isinstance(subject, Graph):
            graph, owner = subject, subject.owning_module
            self.type = "Graph" if owner is None else type(owner).__name__
            if owner is not None:
                self._parameters = dict(owner.named_parameters(remove_duplicate=False))
        else:
            graph, self.type = subject.graph, "Program"
            self._parameters = dict(subject.named_parameters())
            self._paths = {s.arg.name: s.target for s in subject.graph_signature.input_specs}
        results = self._add_graph(graph, {}, (), "")
        for index, result in enumerate(results):
            name = f"output {index}" if len(results) > 1 else "output"
            self.steps.append(Step(result.node, name, "output", "", result.shape, (), [result]))

    def of_kind(self, kind: Kind) -> list[Step]:
        return [step for step in self.steps if step.kind == kind]

    def _add_graph(
        self, graph: Graph, steps: dict[Node, Step], around: tuple[Call, ...], prefix: str
    ) -> list[Step]:
        """Gives the results. `steps` starts with what the placeholders of a body stand for."""
        for node in graph.nodes:
            if node.op == "output":
                return [steps[n] for n in tree_leaves(node.args) if isinstance(n, Node)]
            if node in steps or body_of(node) is not None:
                continue
            shape = shape_text(node.meta.get("val", node.meta.get("tensor_meta")))
            if node.op in ("placeholder", "get_attr"):
                path = node.target if node.op == "get_attr" else self._paths.get(node.name)
                step = Step(node, path or node.name, "state" if path else "input", "", shape)
            else:
                calls = self._calls(node, around)
                inputs = [steps[n] for n in node.all_input_nodes if n in steps]
                inputs += self._add_bodies(node, steps, calls, prefix)
                step = Step(node, prefix + node.name, "operator", _operator(node), shape, calls)
                step.inputs, step.flops = inputs, flops_of(node)
                step.source = source_of(node.stack_trace or "")
            steps[node] = step
            self.steps.append(step)
        return []

    def _add_bodies(
        self, node: Node, steps: dict[Node, Step], calls: tuple[Call, ...], prefix: str
    ) -> Iterator[Step]:
        """Gives their results. Their operands are in the lists among the arguments."""
        for holder in node.all_input_nodes:
            if (body := body_of(holder)) is None:
                continue
            self.has_bodies = True
            operands = [o for arg in node.args if isinstance(arg, (tuple, list)) for o in arg]
            pairs = zip(body.graph.find_nodes(op="placeholder"), operands, strict=False)
            given = {inner: steps[outer] for inner, outer in pairs if isinstance(outer, Node)}
            key = prefix + holder.name
            call = Call(key, calls[-1].path if calls else "", "", holder.target)
            yield from self._add_graph(body.graph, given, (*calls, call), f"{key}/")

    def _calls(self, node: Node, around: tuple[Call, ...]) -> tuple[Call, ...]:
        calls = list(around)
        for key, (path, cls) in node.meta.get("nn_module_stack", {}).items():
            name = cls.__name__ if isinstance(cls, type) else str(cls).rpartition(".")[2]
            if not path:
                self.type = name
            elif all(key != call.key for call in around):
                label = path.removeprefix(f"{calls[-1].path}.") if calls else path
                calls.append(Call(key, path, name, label))
        return tuple(calls)

    @cached_property
    def modules(self) -> dict[str, Module]:
        """By path. Each follows its parent, and siblings are in the order of their first calls."""
        operators = self.of_kind("operator")
        types = {call.path: call.type for step in operators for call in step.calls if call.type}
        types[""] = self.type
        owners = [name.rpartition(".")[0] for name in self._parameters]
        paths = dict.fromkeys(p for path in [*types, *owners] for p in _lineage(path))
        rank = {path: position for position, path in enumerate(paths)}
        ordered = sorted(paths, key=lambda path: [rank[p] for p in _lineage(path)])
        modules = {path: Module(path, types.get(path, "")) for path in ordered}

        for step in operators:
            called = {"", *(call.path for call in step.calls)}
            containers = {p for path in called for p in _lineage(path) if p not in types}
            for path in called | containers:
                modules[path].steps.append(step)

        held: dict[str, dict[object, int]] = defaultdict(dict)
        for owner, tensor in zip(owners, self._parameters.values(), strict=True):
            for path in _lineage(owner):
                held[path][_identity(tensor)] = tensor.numel()
        for path, sizes in held.items():
            modules[path].parameters = sum(sizes.values())
        return modules


def body_of(node: Node) -> GraphModule | None:
    """The branch or loop body that the node names, if it does."""
    owner = node.graph.owning_module
    if node.op != "get_attr" or owner is None or not has_attribute(owner, node.target):
        return None
    body = attribute_at(owner, node.target)
    return body if isinstance(body, GraphModule) else None


def shape_text(value: Any) -> str:
    """Such as `f32[batch, 64]`. A number gives its value or its expression."""
    if isinstance(getattr(value, "dtype", None), torch.dtype):
        return f"{dtype_abbrs.get(value.dtype, value.dtype)}{list(value.shape)}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(shape_text, value))})"
    return "" if value is None else repr(value)


def _operator(node: Node) -> str:
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket).removeprefix("aten.")
    return target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


def _lineage(path: str) -> list[str]:
    """`a.b` gives the root, `a` and `a.b`."""
    return ["", *accumulate(path.split("."), "{}.{}".format)] if path else [""]


def _identity(tensor: Tensor) -> object:
    """Tied weights count once, also where a file has made two tensors of them."""
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.numel()
