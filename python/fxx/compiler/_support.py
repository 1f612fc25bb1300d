"""What the C++ engine needs from Python: facts about libraries, and rare calls spelled out."""

from __future__ import annotations

import collections
import copy
import copyreg
import functools
import importlib
import itertools
import logging
import opcode
import operator
import random
import re
import string
import sys
import traceback
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
import torch._functorch.eager_transforms
import torch._functorch.vmap
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from fxx._authors import is_pytorchs_file
from fxx.compiler import _subgraphs, _substitutes
from fxx.compiler._errors import EagerWarning
from fxx.compiler._marks import is_compiling

set_eval_frame = vars(torch._C)["_dynamo"].eval_frame.set_eval_frame

_NUMPY = sys.modules.get("numpy")  # Torch has imported it, if it is installed.


def _is_pytorchs_own(function: Any, name: str) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and is_pytorchs_file(code.co_filename) and code.co_name == name


# The engine takes shortcuts through these three, unless someone has replaced them.
_CALLS_AS_KNOWN = _is_pytorchs_own(nn.Module.__call__, "_wrapped_call_impl") and _is_pytorchs_own(
    nn.Module._call_impl, "_call_impl"
)
MODULE_CALL_IMPL = nn.Module._call_impl
MODULE_GETATTR_CODE = (
    nn.Module.__getattr__.__code__
    if _is_pytorchs_own(nn.Module.__getattr__, "__getattr__")
    else None
)
MODULE_HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_forward_hooks", "_forward_pre_hooks")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical", "log")

_DRAWS = [
    vars(random.Random)[name]
    for name in ("randint", "randrange", "uniform", "normalvariate", "expovariate")
]

# The first role that lists a function counts. `module:name` stands for one that may not be imported
# yet, or that is made anew each time.
ROLES: dict[str, list[Any]] = {
    "module_call": [nn.Module.__call__] if _CALLS_AS_KNOWN else [],
    "is_compiling": [is_compiling, torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling],
    "opaque": [
        _subgraphs._checkpoint,
        _substitutes._drawn,
        torch._functorch.eager_transforms.grad_and_value_impl,
        torch._functorch.eager_transforms._jvp_with_argnums,
        torch._functorch.eager_transforms._vjp_with_argnums,
        "torch._functorch.eager_transforms:_vjp_with_argnums.<locals>.wrapper",
        "torch._functorch.eager_transforms:jacrev.<locals>.wrapper_fn",
        torch._functorch.vmap.vmap_impl,
        *(
            f"torch.distributed.tensor._api:DTensor.{name}"
            for name in ("from_local", "redistribute", "to_local", "full_tensor")
        ),
    ],
    # Our own two are as PyTorch's: they change nothing in Python, and a capture sees only one way.
    "uses_dynamo": [
        _subgraphs._branch,
        _subgraphs._loop,
        "torch.nn.attention.flex_attention:flex_attention",
        *(f"torch._higher_order_ops.{name}:{name}" for name in ("map", "scan", "associative_scan")),
    ],
    "substituted": [
        *(f"torch._higher_order_ops.{name}:{name}" for name in ("cond", "while_loop")),
        torch._check_tensor_all_with,
    ],
    "checkpoint": [torch.utils.checkpoint.checkpoint, "torch.utils.checkpoint:_checkpoint_impl"],
    "new_subgraph": [_subgraphs.new_subgraph],
    "draw": _DRAWS,
    "calls_modes": [torch.overrides.handle_torch_function],
    "initializes": [nn.modules.lazy.LazyModuleMixin._infer_parameters],
    "graph_break": ["torch._dynamo.decorators:graph_break"],
    "tensor_hook": [Tensor.register_hook],
    "hook_removal": [torch.utils.hooks.RemovableHandle.remove],
    "log": [getattr(owner, name) for owner in (logging, logging.Logger) for name in _LOG_LEVELS],
    "query": [
        importlib.import_module,
        vars(re)["_compile"],
        torch.accelerator.current_accelerator,
        logging.getLogger,
        logging.Logger.isEnabledFor,
        logging.Logger.getEffectiveLevel,
        *(getattr(_NUMPY, name, None) for name in ("iinfo", "finfo")),
    ],
    "shows_tensor": [Tensor.__repr__],
    "copy_tensor": [copy.copy, Tensor.__deepcopy__],
    "check": [torch._check, torch._assert],
    # Each would break somewhere inside. Breaking before it names the call that the user wrote.
    "eager": [
        torch.autograd.grad,
        torch.manual_seed,
        *(f for f in vars(random.Random).values() if isinstance(f, types.FunctionType)),
    ],
    "backward": [Tensor.backward, torch.autograd.backward],
    "hides_from_dynamo": ["torch._compile:_disable_dynamo.<locals>.inner"],
    "numpy": [getattr(_NUMPY, name, None) for name in ("ones", "full", "eye", "identity")],
    "lazy": [
        vars(torch).get("__getattr__"),
        type(torch.ops).__getattr__,
        torch._ops._OpNamespace.__getattr__,
        torch._ops.OpOverloadPacket.__getattr__,
    ],
}

# These only compare ids, and guards already say which objects are the same.
ID_USERS = (
    copy.deepcopy.__code__,
    Tensor.__hash__.__code__,
    *(
        vars(copy)[name].__code__
        for name in (
            "_deepcopy_list",
            "_deepcopy_tuple",
            "_deepcopy_dict",
            "_keep_alive",
            "_reconstruct",
        )
    ),
)
COPYREG_FUNCTIONS = tuple(
    vars(copyreg)[name]
    for name in ("__newobj__", "__newobj_ex__", "_reconstructor", "_slotnames", "_reduce_ex")
)

# Before Python 3.12 it takes a lock.
HARMLESS_CONTEXT_USERS = (functools.cached_property.__get__.__code__,)

# Leaving a `with` block through one of these only restores what an error in a graph restores too.
MODE_EXITS = tuple(
    vars(block)["__exit__"]
    for block in (
        torch.no_grad,
        torch.enable_grad,
        torch.set_grad_enabled,
        torch.autocast,
        torch.profiler.record_function,
    )
)

# By the argument of BINARY_OP.
ARITHMETIC_SYMBOLS = tuple(symbol for _, symbol in vars(opcode)["_nb_ops"])

# By the conversion of an f-string's field, and by the argument of BINARY_OP.
FORMATS = (
    format,
    *(lambda value, spec="", f=f: format(f(value), spec) for f in (str, repr, ascii)),
)
TEXT_OPERATORS = {0: operator.add, 6: operator.mod, 13: operator.add, 19: operator.mod}

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
# The method that a function of `operator` calls on its left operand, and else on its right one.
_METHODS = {
    **{f"__{i}{name}__": f"__r{name}__" for name in _ARITHMETIC for i in ("", "i")},
    **{f"__{name}__": f"__{mirror}__" for name, mirror in _MIRRORED.items()},
}
TENSOR_OPERATORS = {getattr(operator, left): (left, right) for left, right in _METHODS.items()}
OPERATOR_METHODS = (
    *_METHODS,
    *(f"__{name}__" for name in ("neg", "pos", "invert", "contains", "getitem", "setitem")),
)

# With dynamic=True, the sizes and numbers in these still vary only once they have changed.
STATE_HOLDERS = (nn.Module, nn.Parameter, torch.optim.Optimizer)


_INSTRUCTIONS = {
    "LOAD_BUILD_CLASS": "a class statement",
    "LOAD_NAME": "the code of a module or a class",
    "GET_AWAITABLE": "await",
}


class Callback(functools.partial[Any]):
    """What `map` and its like hold during a capture, in the place of the program's `function`."""

    function: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.function,), 0)


def hidden_optimizer_code(wrapper: Any) -> Any:
    """What a wrapper that keeps Dynamo out of PyTorch's optimizers calls, or None."""
    inner = getattr(wrapper, "__wrapped__", None)
    return inner if str(getattr(inner, "__module__", "")).startswith("torch.optim.") else None


def describe_callee(callee: Any) -> str:
    owner = getattr(callee, "__self__", None)
    name = getattr(callee, "__qualname__", None) or type(callee).__qualname__
    if name.startswith("pybind11"):
        name = f"{callee.__module__}.{callee.__name__}"
    if isinstance(owner, types.ModuleType) and owner.__name__ != "builtins":
        name = f"{owner.__name__}.{name}"
    name = name.replace("_VariableFunctionsClass.", "torch.").replace("TensorBase.", "Tensor.")
    return f"{name}()"


def describe_opcode(number: int) -> str:
    name = opcode.opname[number]
    return _INSTRUCTIONS.get(name, f"the instruction {name}")


def name_arguments(callee: Any, count: int, keywords: tuple[str, ...]) -> tuple[str, ...]:
    """How guards call the callee and each argument."""
    is_module = isinstance(callee, nn.Module)
    is_forward = isinstance(callee, types.MethodType) and isinstance(callee.__self__, nn.Module)
    function = getattr(type(callee), "forward", None) if is_module else callee
    skipped = 1 if is_module or isinstance(function, types.MethodType) else 0
    function = function.__func__ if isinstance(function, types.MethodType) else function
    names: tuple[str, ...] = ()
    own_name = "self" if is_module else "callee"
    if isinstance(function, types.FunctionType):
        names = function.__code__.co_varnames[skipped : function.__code__.co_argcount][:count]
        own_name = own_name if is_module else "self." * is_forward + function.__name__
    return own_name, *names, *(f"args[{i}]" for i in range(len(names), count)), *keywords


_CALLER = (lambda call: call()).__code__


def code_at(code: types.CodeType, line: int) -> types.CodeType:
    """Code that calls its argument, and passes for a line of `code`."""
    return _CALLER.replace(
        co_filename=code.co_filename,
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=max(line, 1),
    )


def join(*parts: str) -> str:
    return "".join(parts)


def pack(*items: Any) -> tuple[Any, ...]:
    return items


def make_type(origin: Any, arguments: tuple[Any, ...]) -> Any:
    if origin is None:
        return functools.reduce(operator.or_, arguments)
    if origin is types.UnionType:  # Since Python 3.14, it is `typing.Union`.
        return cast(Any, origin)[arguments]
    return types.GenericAlias(origin, arguments)


def error_filters() -> tuple[str, ...]:
    # Since Python 3.14, a context may have filters of its own.
    filters = getattr(warnings, "_get_filters", lambda: warnings.filters)()
    return tuple(repr(entry) for entry in filters if entry[0] == "error")


def has_compound_fields(template: str) -> bool:
    try:
        fields = list(string.Formatter().parse(template))
    except ValueError:
        return True
    return any(
        "." in name or "[" in name or has_compound_fields(spec or "")
        for _, name, spec, _ in fields
        if name is not None
    )


def call_getter(kind: str, keys: tuple[Any, ...], target: Any) -> Any:
    if kind == "methodcaller":
        return getattr(target, keys[0])(*keys[1:])
    values = [
        target[key] if kind == "itemgetter" else functools.reduce(getattr, key.split("."), target)
        for key in keys
    ]
    return values[0] if len(values) == 1 else tuple(values)


def gather_if_tensors(items: Iterator[Any]) -> Iterable[Any]:
    """The same items, in a list if they are tensors, and otherwise as lazily as before."""
    first = list(itertools.islice(items, 1))
    everything = itertools.chain(first, items)
    return list(everything) if first and isinstance(first[0], Tensor) else everything


def gather_numbers(items: Iterator[Any]) -> Iterable[Any]:
    """The same items, in a list if all are plain numbers. From any other on, they stay lazy."""
    gathered = []
    for item in items:
        gathered.append(item)
        if type(item) is not int and type(item) is not float:
            return itertools.chain(gathered, items)
    return gathered


def sum_of(*numbers: float) -> float:
    return sum(numbers)


def modes_allow_graphs() -> bool:
    """Whether each active dispatch mode has agreed to see only what a compiled graph calls."""
    modes = _get_current_dispatch_mode_stack()
    return all(mode.ignore_compile_internals() and not mode.is_infra_mode() for mode in modes)


def is_profiler_range(handle: Any) -> bool:
    return bool(handle._type().qualified_name().endswith(".profiler._RecordFunction"))


@functools.cache
def ended_profiler_range() -> object:
    with torch.profiler.record_function("fxx") as scope:
        return scope.record


def reduce_iterator(iterator: Iterator[Any]) -> Any:
    if type(iterator).__module__ != "itertools":
        return iterator.__reduce__()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return iterator.__reduce__()


def restore_iterator(make: Any, arguments: tuple[Any, ...], state: Any = None) -> Any:
    iterator = make(*arguments)
    if state is not None and make.__module__ == "itertools":
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            iterator.__setstate__(state)
    elif state is not None:
        iterator.__setstate__(state)
    return iterator


def iterate_over_dict(table: dict[Any, Any], view: str, backwards: bool, left: int) -> Any:
    base = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    entries = getattr(base, view)(table)
    iterator = reversed(entries) if backwards else iter(entries)
    skipped = dict.__len__(table) - left
    next(itertools.islice(iterator, skipped, skipped), None)
    return iterator


def choose(candidates: list[Any], largest: bool) -> Tensor:
    """`max` or `min` by Python's rule, which keeps the earlier one unless the later beats it."""
    like = next(each for each in candidates if isinstance(each, Tensor))
    best, *rest = (c if isinstance(c, Tensor) else torch.full_like(like, c) for c in candidates)
    for other in rest:
        best = torch.where(other > best if largest else other < best, other, best)
    return best


def is_excused(callee: Any) -> bool:
    """Whether a strict export lets a call of C code pass although it has no rule.

    Export itself answers for PyTorch's functions, and what PyTorch does for itself, or a module
    while it is imported, is not the program's doing.
    """
    owner = getattr(callee, "__objclass__", None) or getattr(callee, "__self__", None)
    packages = {str(getattr(x, "__module__", "")).split(".")[0] for x in (callee, owner)}
    if packages & {"torch", "fxx"} or getattr(callee, "__name__", None) == "intercepted":
        return True
    callers = [str(f.f_globals.get("__name__")) for f, _ in traceback.walk_stack(sys._getframe(1))]
    packages_up = (name.split(".")[0] for name in callers)
    nearest = next((name for name in packages_up if name not in sys.stdlib_module_names), None)
    return nearest in ("torch", "fxx") or "importlib._bootstrap" in callers


@functools.cache
def warn_of_debugger() -> None:
    message = "a debugger or a tracer is active, so compiled functions run eagerly"
    warnings.warn(message, EagerWarning, stacklevel=2)


def warn_of_full_cache(function: Any, reason: str) -> None:
    message = f"new calls of {describe_callee(function)} run eagerly: {reason}"
    warnings.warn(message, EagerWarning, stacklevel=2)
