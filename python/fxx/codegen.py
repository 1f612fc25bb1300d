"""Python code for a graph. C++ writes the statements; a `CodeGen` frames them."""

from __future__ import annotations

import builtins
import functools
import inspect
import itertools
import linecache
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from torch.utils import _pytree as pytree

from fxx import _C
from fxx._names import Globals

if TYPE_CHECKING:
    from fxx._readable import Describer
    from fxx.graph import Graph

TransformCodeFunc = Callable[[list[str]], list[str]]


@dataclass
class PythonCode:
    src: str
    globals: dict[str, Any]
    imports: list[str] = field(default_factory=list)
    """The statements at the top of `src`."""
    unnamed: list[Any] = field(default_factory=list)
    """The values in `globals` that no import can give."""

    @property
    def definition(self) -> str:
        """`src` without its imports."""
        return self.src.partition("\n\n\n")[2]


class CodeGen:
    """Decides how a graph's function takes its inputs and returns its result."""

    def __init__(self) -> None:
        self._body_transformer: TransformCodeFunc | None = None
        self._func_name = "forward"

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str) -> str:
        """The `def` line, and any statements that give the placeholders their values."""
        parameters = ", ".join(["self", *free_vars])
        return f"def {self._func_name}({parameters}){maybe_return_annotation}:"

    def generate_output(self, output_args: Any, *, repr_fn: Callable[[Any], str] = repr) -> str:
        return f"return {repr_fn(output_args)}"

    def process_inputs(self, *args: Any) -> Any:
        """The values of the placeholders, for the arguments of a call."""
        return args

    def process_outputs(self, outputs: Any) -> Any:
        """The result of a call, for the value of the output node."""
        return outputs

    def additional_globals(self) -> list[tuple[str, Any]]:
        return []


class FlatInputs(CodeGen):
    """For a function whose arguments are containers, with one placeholder for each leaf."""

    def __init__(self, parameters: list[str], spec: Any) -> None:
        super().__init__()
        self.parameters, self.spec = parameters, spec

    def gen_fn_def(self, free_vars: list[str], maybe_return_annotation: str) -> str:
        head = super().gen_fn_def(self.parameters, maybe_return_annotation)
        return f"{head}\n    {unpacking(free_vars)} = flatten_inputs({', '.join(self.parameters)})"

    def process_inputs(self, *args: Any) -> Any:
        if not any(isinstance(arg, _C.Proxy) for arg in args):
            return self.spec.flatten_up_to(args)
        blank = self.spec.unflatten(range(self.spec.num_leaves))
        return [pytree.key_get(args, path) for path, _ in pytree.tree_leaves_with_path(blank)]

    def additional_globals(self) -> list[tuple[str, Any]]:
        return [("flatten_inputs", self.process_inputs)]


def unpacking(parameters: list[str]) -> str:
    """The left side of an assignment to each of the parameters."""
    names = (text.partition("=")[0].partition(":")[0].strip() for text in parameters)
    return f"[{', '.join(name for name in names if name != '*')}]"


def is_standard(codegen: CodeGen) -> bool:
    return type(codegen) is CodeGen and codegen._body_transformer is None


def write(graph: Graph, root: str = "self", describe: Describer | None = None) -> PythonCode:
    variables = _C.Variables(graph)
    codegen, scope = graph._codegen, Globals(variables.is_local)
    parameters, body, result, annotation = variables.write(root, scope, describe)
    if type(codegen) is CodeGen:
        body.append(f"return {result}\n")
    else:
        body.append(_custom_output(graph, result) + "\n")
        scope.values.update(codegen.additional_globals())
        scope.unnamed += [value for _, value in codegen.additional_globals()]
    if codegen._body_transformer:
        body = codegen._body_transformer(body)
    head = codegen.gen_fn_def(parameters, annotation)
    statements = "".join(body).replace("\n", "\n    ")
    source = "\n".join(scope.imports) + f"\n\n\n{head}\n    {statements}"
    return PythonCode(source, scope.values | graph._extra_globals, [*scope.imports], scope.unnamed)


def _custom_output(graph: Graph, text: str) -> str:
    result, generate = graph.output_node().args[0], graph._codegen.generate_output
    if "repr_fn" not in inspect.signature(generate).parameters:
        return generate(result)
    return generate(result, repr_fn=lambda value: text if value is result else repr(value))


def _only_flattens(graph: Graph) -> bool:
    codegen = graph._codegen
    if type(codegen) is not FlatInputs or codegen._body_transformer is not None:
        return False
    inputs = graph.find_nodes(op="placeholder")
    return not graph._nodes_with("keyword_only") and all("*" not in n.target for n in inputs)


def _flattening(codegen: Any, flat: Callable[..., Any]) -> Any:
    """Compiling the source of a large graph would take longer than recording it."""
    names = ", ".join(codegen.parameters)
    source = f"def forward(self, {names}): return _fxx_flat(self, *_fxx_flatten({names}))"
    scope = {"_fxx_flat": flat, "_fxx_flatten": codegen.process_inputs}
    exec(source, scope)
    return scope.pop("forward")


_file_numbers = itertools.count()


class Forward:
    """A graph as a method. Its source is written when a traceback or TorchScript asks for it."""

    def __init__(self, graph: Graph) -> None:
        """Nothing may edit `graph` afterwards."""
        self.graph = graph
        # No `__name__`: the Dynamo of torch 2.13 would import it.
        self._scope: dict[str, Any] = {"__builtins__": builtins}
        file = f"<fxx graph>.{next(_file_numbers)}"
        if is_standard(graph._codegen):
            self.function = _C.Variables(graph).assemble(self._scope, file, 1)
        elif _only_flattens(graph):
            flat = _C.Variables(graph).assemble(self._scope, file, 2)
            self.function = _flattening(graph._codegen, flat)
        else:
            exec(compile(self.src, file, "exec", dont_inherit=True), self._scope)
            self.function = self._scope.pop(graph._codegen._func_name)
        reference = weakref.ref(self)
        linecache.cache[file] = (lambda: getattr(reference(), "src", None),)
        weakref.finalize(self, linecache.cache.pop, file, None).atexit = False

    @functools.cached_property
    def src(self) -> str:
        code = write(self.graph)
        self._scope.update(code.globals)
        return code.definition
