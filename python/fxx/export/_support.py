"""What the C++ export layer needs from Python: facts about torch, and rare calls spelled out."""

from __future__ import annotations

import copy
import enum
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxx import _C
from fxx._names import signature_of

CONSTANT_TYPES = (
    types.NoneType,
    types.EllipsisType,
    int,
    float,
    complex,
    str,
    bytes,
    enum.Enum,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)

_INDEX_DTYPES = (torch.int8, torch.int16, torch.int32, torch.int64)

MODULE_CALL_CODE = nn.Module._call_impl.__code__
MODULE_WRAPPER_CODE = nn.Module._wrapped_call_impl.__code__
MODULE_GETATTR = nn.Module.__getattr__


class Holder(nn.Module):
    """A submodule that only holds state. C++ makes these by the hundred, without `__init__`."""

    def _get_name(self) -> str:
        return "Module"


def _make_on_first_use(name: str, blank: Any) -> None:
    lazy = functools.cached_property(lambda _: copy.copy(blank))
    lazy.__set_name__(Holder, name)
    setattr(Holder, name, lazy)


# A dozen empty tables of hooks for each holder would cost a sixth of an export.
for _name, _blank in vars(nn.Module()).items():
    if _name not in ("training", "_parameters", "_buffers", "_modules"):
        _make_on_first_use(_name, _blank)


def holds_model_state(cls: type) -> bool:
    """Whether an attribute of this class is part of the model, as a logger or a queue is not."""
    if cls is types.SimpleNamespace:
        return True
    package = str(cls.__module__).partition(".")[0]
    return (
        cls.__dictoffset__ != 0
        and not issubclass(cls, (type, types.ModuleType))
        and package not in sys.stdlib_module_names
    )


@functools.lru_cache(maxsize=1024)
def is_plain_class(cls: type) -> bool:
    """Whether its instances are no more than their attributes, as dataclasses and caches are."""
    special = (*CONSTANT_TYPES, Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    if not holds_model_state(cls) or issubclass(cls, special):
        return False
    own = [base for base in cls.__mro__ if base not in (object, types.SimpleNamespace)]
    hidden = ("__new__", "__call__", "__del__")
    return not any(vars(b).get("__slots__") or any(n in vars(b) for n in hidden) for b in own)


ObjectContext = tuple[list[str], dict[str, Any]]


def describe_object(instance: object) -> ObjectContext:
    """The attributes that are its children, and those that are part of what it is."""
    kinds = (type, types.FunctionType, types.BuiltinFunctionType, torch.dtype, torch.device)
    fixed = {name: value for name, value in vars(instance).items() if isinstance(value, kinds)}
    return [name for name in vars(instance) if name not in fixed], fixed


def parts_of(tree: Any, context: tuple[Any, ...], is_object: bool) -> list[Any] | None:
    """The children of an object, or of whatever stands for a record. None if it has others."""
    keys = context[0]
    if is_object:
        names, fixed = describe_object(tree)
        fits = set(names) == set(keys) and fixed == context[1]
        return [vars(tree)[key] for key in keys] if fits else None
    if isinstance(tree, (list, tuple)):
        return list(tree)
    for parts in (tree if isinstance(tree, Mapping) else {}, getattr(tree, "__dict__", {})):
        if all(key in parts for key in keys):
            return [parts[key] for key in keys]
    return None


def build_object(cls: Any, context: ObjectContext, children: list[Any]) -> Any:
    instance = cls.__new__(cls)
    vars(instance).update(zip(context[0], children, strict=True), **context[1])
    return instance


def positional_names(module: nn.Module) -> tuple[list[str], str]:
    """The positional parameters of `forward`, and the name of its `*args`."""
    program: _C.Program | None = vars(module).get("_fxx_program")
    if program is not None and getattr(module, "_takes_model_arguments", False):
        return program.positional_names()
    function = inspect.unwrap(getattr(module.forward, "__func__", module.forward))
    is_plain = inspect.ismethod(module.forward) and inspect.isfunction(function)
    if is_plain and not hasattr(module.forward, "__signature__") and function.__code__.co_argcount:
        # `inspect.signature` would take a thirtieth of a small model's export.
        names, rest, _ = inspect.getargs(function.__code__)
        return names[1 : function.__code__.co_argcount], rest or "args"
    parameters = parameters_of(module)
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return named, next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")


def parameters_of(module: nn.Module) -> list[inspect.Parameter]:
    try:
        return list(signature_of(module.forward).parameters.values())
    except ValueError:  # TorchScript and builtins have no signature.
        return []


class FakeContext:
    """What `torch.library.get_ctx()` gives the function that describes a custom operator."""

    def new_dynamic_size(self, *, min: int = 0, max: int | None = None) -> torch.SymInt:
        return _C.unknown_size(min, math.inf if max is None else max)

    create_unbacked_symint = new_dynamic_size


class Expression(str):
    """The `expr` of a symbolic number's node: its text, where PyTorch has a sympy object."""

    node: Any

    def __new__(cls, node: Any) -> Expression:
        text = super().__new__(cls, str(node))
        text.node = node
        return text


class ShapeEnvironment:
    """Answers `guard_or_false`, `statically_known_true` and their kin."""

    @staticmethod
    def evaluate_sym_node(node: Any, size_oblivious: bool, fallback_value: bool) -> bool:
        return bool(node.guard_or_true("", 0) if fallback_value else node.guard_or_false("", 0))

    @staticmethod
    def _maybe_evaluate_static(expression: Expression) -> bool | None:
        known: bool | None = expression.node.known()
        return known


def describe_fake(tensor: Tensor) -> str:
    details = [f"size={tuple(tensor.shape)}"]
    if tensor.device.type != "cpu":
        details.insert(0, f"device='{tensor.device}'")
    if tensor.dtype != torch.float32:
        details.append(f"dtype={tensor.dtype}")
    return f"FakeTensor(..., {', '.join(details)})"


class FakeTensor(Tensor):
    """A node's `meta["val"]`: a shape, strides, a dtype and a device, with no data."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return describe_fake(self)


def tolist(tensor: Tensor) -> Any:
    return [tolist(row) for row in tensor.unbind()] if tensor.dim() else tensor.item()


def select_numbers(tensor: Tensor, index: Any) -> tuple[Tensor, tuple[Any, ...]]:
    """Split `tensor[index]` into a view that applies the integers, and the rest of the index."""

    def number(part: Any) -> Any:
        is_scalar = isinstance(part, Tensor) and part.dim() == 0
        return part.item() if is_scalar and part.dtype in _INDEX_DTYPES else part

    def width(part: Any) -> int:
        if isinstance(part, list):
            part = torch.as_tensor(part)
        if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
            return part.dim()
        return 0 if part is None or part is ... or isinstance(part, bool) else 1

    parts = [number(part) for part in (index if isinstance(index, tuple) else (index,))]
    skipped = tensor.dim() - sum(map(width, parts))
    rest: list[Any] = []
    dim = 0
    for part in parts:
        if isinstance(part, torch.SymInt):
            tensor = tensor.select(dim, part)
        else:
            bounds = (part.start, part.stop, part.step) if isinstance(part, slice) else None
            rest.append(slice(*map(number, bounds)) if bounds else part)
            dim += skipped if part is ... else width(part)
    return tensor, tuple(rest) or (...,)


def tensor_from_parts(
    data: Any,
    dtype: torch.dtype | None = None,
    device: Any = None,
    *,
    requires_grad: bool | None = False,
    **_ignored: Any,
) -> Tensor:
    """`torch.tensor(data)` for nested lists that hold one-element tensors or symbolic numbers."""

    def dtypes(part: Any) -> Iterator[torch.dtype]:
        if isinstance(part, (list, tuple)):
            for item in part:
                yield from dtypes(item)
        elif isinstance(part, Tensor):
            yield part.dtype
        else:
            kinds = {torch.SymBool: False, torch.SymInt: 0, int: 0, torch.SymFloat: 0.0, float: 0.0}
            yield torch.result_type(kinds.get(type(part), part), False)

    def build(part: Any) -> Tensor:
        if isinstance(part, (list, tuple)):
            return torch.stack([build(item) for item in part])
        if isinstance(part, Tensor):
            return part.detach().reshape(()).to(device, dtype)
        return torch.full((), part, dtype=dtype, device=device)

    dtype = dtype or functools.reduce(torch.promote_types, dtypes(data))
    device = torch.get_default_device() if device is None else device
    return build(data).requires_grad_() if requires_grad else build(data)


def new_tensor_maker(like: Tensor) -> Callable[..., Tensor]:
    return functools.partial(tensor_from_parts, dtype=like.dtype, device=like.device)


def register_hooks(tensor: Tensor, hooks: Mapping[int, Callable[[Tensor], Any]]) -> None:
    if tensor.requires_grad:
        for hook in hooks.values():
            tensor.register_hook(hook)  # type: ignore[no-untyped-call]


def retain_grad(tensor: Tensor) -> None:
    if tensor.requires_grad:
        tensor.retain_grad()


def script_graph(
    call: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> tuple[torch.Graph, tuple[Any, ...]]:
    """The graph that a call `(function_or_method, *args)` runs, and its inputs."""
    script, *args = call
    if isinstance(script, torch._C.ScriptMethod):
        args.insert(0, script.owner)
    formals, named = script.schema.arguments, dict(kwargs or {})
    for formal in formals[len(args) :]:
        if formal.name not in named and not formal.has_default_value():
            raise TypeError(f"{script.name}() is missing the argument '{formal.name}'")
        args.append(named.pop(formal.name, formal.default_value))
    if named or len(args) > len(formals):
        raise TypeError(f"{script.name}() got arguments that it does not take")
    values = tuple(
        float(arg) if type(arg) is int and str(formal.type) in ("float", "Optional[float]") else arg
        for arg, formal in zip(args, formals, strict=True)
    )
    return _for_bare_interpreter(script.inlined_graph), (values,)


def _for_bare_interpreter(graph: Any) -> Any:
    """It would fix the sizes of a tensor that is an input by itself, or is in a returned tuple."""
    inputs, whole = list(graph.inputs()), graph.addInput()
    whole.setType(torch._C.TupleType([each.type() for each in inputs]))
    items = graph.prependNode(graph.create("prim::TupleUnpack", [whole], len(inputs))).outputs()
    for old, new in zip(inputs, items, strict=True):
        old.replaceAllUsesWith(new.setType(old.type()))
        graph.eraseInput(0)
    (result,) = graph.outputs()
    is_plain_tuple = result.type().annotation_str.startswith("Tuple[")
    if is_plain_tuple and len(kinds := result.type().elements()) > 1:
        graph.eraseOutput(0)
        items = graph.appendNode(graph.create("prim::TupleUnpack", [result], len(kinds))).outputs()
        for item, kind in zip(items, kinds, strict=True):
            graph.registerOutput(item.setType(kind))
    return graph


def round_integer(number: Any, ndigits: int | None = None) -> Any:
    """As `round` of an int, where a half goes to the even side."""
    if ndigits is None or ndigits >= 0:
        return number
    unit = 10**-ndigits
    return (2 * number + unit - 1 + number // unit % 2) // (2 * unit) * unit
