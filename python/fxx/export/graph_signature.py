"""What each input and result of an exported graph stands for, in `torch.export`'s terms."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch.utils._pytree import TreeSpec

from fxx._C import Node, Program
from fxx.export import _trees
from fxx.graph import Graph


@dataclass
class TensorArgument:
    name: str


@dataclass
class SymIntArgument:
    name: str


@dataclass
class SymFloatArgument:
    name: str


@dataclass
class SymBoolArgument:
    name: str


@dataclass
class ConstantArgument:
    name: str
    value: Any


ArgumentSpec = (
    TensorArgument | SymIntArgument | SymFloatArgument | SymBoolArgument | ConstantArgument
)


class InputKind(Enum):
    USER_INPUT = auto()
    PARAMETER = auto()
    BUFFER = auto()
    CONSTANT_TENSOR = auto()


class OutputKind(Enum):
    USER_OUTPUT = auto()
    BUFFER_MUTATION = auto()
    """The new value of a buffer or of a tensor attribute."""
    PARAMETER_MUTATION = auto()
    USER_INPUT_MUTATION = auto()


@dataclass
class InputSpec:
    kind: InputKind
    arg: ArgumentSpec
    target: str | None
    persistent: bool | None = None

    def __str__(self) -> str:
        persistent = "" if self.persistent is None else f" persistent={self.persistent}"
        return _describe(self) + persistent


@dataclass
class OutputSpec:
    kind: OutputKind
    arg: ArgumentSpec
    target: str | None

    def __str__(self) -> str:
        return _describe(self)


@dataclass
class ExportGraphSignature:
    input_specs: list[InputSpec]
    output_specs: list[OutputSpec]

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.inputs_to_parameters.values())

    @property
    def buffers(self) -> tuple[str, ...]:
        return tuple(self.inputs_to_buffers.values())

    @property
    def non_persistent_buffers(self) -> tuple[str, ...]:
        return tuple(s.target for s in self.input_specs if s.target and s.persistent is False)

    @property
    def lifted_tensor_constants(self) -> tuple[str, ...]:
        return tuple(self.inputs_to_lifted_tensor_constants.values())

    @property
    def user_inputs(self) -> tuple[Any, ...]:
        """The name of each tensor, and the value of each constant."""
        return tuple(_name_or_value(s.arg) for s in self.input_specs if s.target is None)

    @property
    def user_outputs(self) -> tuple[Any, ...]:
        return tuple(_name_or_value(s.arg) for s in self.output_specs if s.target is None)

    @property
    def inputs_to_parameters(self) -> dict[str, str]:
        return self._targets(InputKind.PARAMETER)

    @property
    def inputs_to_buffers(self) -> dict[str, str]:
        return self._targets(InputKind.BUFFER)

    @property
    def inputs_to_lifted_tensor_constants(self) -> dict[str, str]:
        return self._targets(InputKind.CONSTANT_TENSOR)

    @property
    def buffers_to_mutate(self) -> dict[str, str]:
        return self._targets(OutputKind.BUFFER_MUTATION)

    @property
    def parameters_to_mutate(self) -> dict[str, str]:
        return self._targets(OutputKind.PARAMETER_MUTATION)

    @property
    def user_inputs_to_mutate(self) -> dict[str, str]:
        return self._targets(OutputKind.USER_INPUT_MUTATION)

    def _targets(self, kind: InputKind | OutputKind) -> dict[str, str]:
        specs: list[InputSpec | OutputSpec] = [*self.input_specs, *self.output_specs]
        return {s.arg.name: s.target for s in specs if s.kind is kind and s.target is not None}

    def __str__(self) -> str:
        inputs = "".join(f"    {spec}\n" for spec in self.input_specs)
        outputs = "".join(f"    {spec}\n" for spec in self.output_specs)
        return f"\n    # inputs\n{inputs}\n    # outputs\n{outputs}"


@dataclass
class ModuleCallSignature:
    inputs: list[ArgumentSpec]
    outputs: list[ArgumentSpec]
    in_spec: TreeSpec
    out_spec: TreeSpec
    forward_arg_names: list[str] | None = None


@dataclass
class ModuleCallEntry:
    fqn: str
    signature: ModuleCallSignature | None = None
    """Only the root and the calls whose signature is preserved have one."""


def module_calls_of(program: Program) -> list[ModuleCallEntry]:
    def specs(values: list[Any]) -> list[ArgumentSpec]:
        return [TensorArgument(*v) if type(v) is tuple else ConstantArgument("", v) for v in values]

    entries = {path: ModuleCallEntry(path) for path in ("", *program.modules())}
    calls = program.preserved_calls()
    for index, signature in program.signatures().items():
        key, inputs, outputs = ("", [], []) if index is None else calls[index]
        given, returned = map(_trees.to_spec, (_trees.arguments_tree(signature), signature[3]))
        names = _trees.identifiers(signature[0])
        described = ModuleCallSignature(specs(inputs), specs(outputs), given, returned, names)
        entries[key] = ModuleCallEntry(key, described)
    return list(entries.values())


_MUTATIONS = {
    InputKind.PARAMETER: OutputKind.PARAMETER_MUTATION,
    InputKind.USER_INPUT: OutputKind.USER_INPUT_MUTATION,
}


def signature_of(program: Program, graph: Graph) -> ExportGraphSignature:
    placeholders = graph.find_nodes(op="placeholder")
    inputs = [
        InputSpec(
            InputKind[kind], TensorArgument(node.name), path, kept if kind == "BUFFER" else None
        )
        for node, (kind, path, kept) in zip(placeholders, program.state(), strict=False)
    ]
    constants = program.constant_inputs()
    for i, node in enumerate(placeholders[len(inputs) :]):
        arg = ConstantArgument(node.name, constants[i]) if i in constants else _result_spec(node)
        inputs.append(InputSpec(InputKind.USER_INPUT, arg, None))

    results = [_result_spec(result) for result in graph.output_node().args[0]]
    outputs = []
    for result, (index, _) in zip(results, program.updates(), strict=False):
        kind = _MUTATIONS.get(inputs[index].kind, OutputKind.BUFFER_MUTATION)
        outputs.append(OutputSpec(kind, result, inputs[index].target or inputs[index].arg.name))
    outputs += [OutputSpec(OutputKind.USER_OUTPUT, r, None) for r in results[len(outputs) :]]
    return ExportGraphSignature(inputs, outputs)


_SYMBOLIC: dict[type, type[SymIntArgument | SymFloatArgument | SymBoolArgument]] = {
    torch.SymInt: SymIntArgument,
    torch.SymFloat: SymFloatArgument,
    torch.SymBool: SymBoolArgument,
}


def _result_spec(result: Any) -> ArgumentSpec:
    if not isinstance(result, Node):
        return ConstantArgument("", result)
    return _SYMBOLIC.get(type(result.meta.get("val")), TensorArgument)(result.name)


def _name_or_value(arg: ArgumentSpec) -> Any:
    return arg.value if isinstance(arg, ConstantArgument) else arg.name


def _describe(spec: InputSpec | OutputSpec) -> str:
    target = "" if spec.target is None else f" target={spec.target!r}"
    return f"{spec.arg.name}: {spec.kind.name}{target}"
