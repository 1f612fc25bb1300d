"""What src/fxx/python/trace/session.h asks for when the program does something unusual."""

from __future__ import annotations

import datetime
import functools
import inspect
import logging
import operator
import os
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint
from torch import nn

from fxx import _C
from fxx._assumptions import as_assigned
from fxx._authors import is_pytorchs_file, is_users_file
from fxx._C import Attribute, Proxy, session
from fxx._settings import GETTER_OF, change_setting, read_setting
from fxx._tracing import starred
from fxx._tracing.decisions import Decisions
from fxx._tracing.errors import refusal
from fxx._tracing.state import ModelState, varies
from fxx._tracing.tensors import RealTensors
from fxx.export._support import CONSTANT_TYPES

if TYPE_CHECKING:
    from fxx._symbolic_trace import Tracer

Function = Callable[..., Any]
Handler = Callable[..., Any]
"""Takes the policy, the function that was called, and its arguments."""

_NUMPY_GENERATORS = ("Generator", "RandomState", "BitGenerator")
_NUMPY_MAKERS = ("default_rng", "RandomState", "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_STATE_METHODS = ("__init__", "seed", "getstate", "get_state", "setstate", "set_state")


class Policy:
    def __init__(self, tracer: Tracer, runs_leaves: bool) -> None:
        self.tracer = tracer
        self.runs_leaves = runs_leaves
        """If not, torch's own layers need not be saved and restored."""
        self.decisions = decisions = Decisions(tracer)
        self.tensors = RealTensors(tracer)
        self.state = ModelState(tracer)

        # The tables are by id, since a callee need not be hashable.
        self.always = _always()
        wrapped = map(id, (*tracer._autowrapped, *_numpy_functions()))
        self.with_proxies = _WITH_PROXIES | dict.fromkeys(wrapped, Policy.record_wrapped)
        self.on_return = _ON_RETURN
        self.generators = (random.Random, *_from_numpy_random(*_NUMPY_GENERATORS))
        self._seeded: list[Any] = []
        """Generators that the program has seeded, and that so give the same on each call."""
        self.unseeded: list[Any] = []
        """Generators that the program has made. Holding them makes them outlive the trace."""
        self.spell_out = decisions.spell_out
        self.varies = functools.partial(varies, tracer)

        self.note_mode, self.before_store = self.state.note_mode, self.state.before_store
        self.is_same, self.fail_unless_excused = decisions.is_same, decisions.fail_unless_excused
        self.extend = functools.partial(starred.extend, decisions)
        self.spread = functools.partial(starred.spread, decisions)
        self.unpack_star = functools.partial(starred.unpack_star, decisions)
        self.to_tuple = functools.partial(decisions.record, tuple)

    def wrapped_in(self, scope: dict[str, Any]) -> set[int]:
        """The functions that `fxx.wrap` or `torch.fx.wrap` has marked among a module's globals."""
        names = [*scope.get("__fxx_wrapped__", ()), *self._wrapped_by_torch.get(id(scope), ())]
        builtins = vars(sys.modules["builtins"])
        return {id(scope.get(name, builtins.get(name))) for name in names}

    @functools.cached_property
    def _wrapped_by_torch(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        torch_fx = sys.modules.get("torch.fx._symbolic_trace")
        for scope, name in list(torch_fx._wrapped_fns_to_patch) if torch_fx else ():
            names.setdefault(scope, []).append(name)
        return names

    def as_whole(self, container: Any, is_searched: bool) -> Any:
        if not is_searched:
            return _Whole(self.decisions, container)
        is_collection = type(container) in (tuple, list, set, frozenset, dict)
        if is_collection and all(isinstance(item, (*CONSTANT_TYPES, tuple)) for item in container):
            return _Whole(self.decisions, list(container))
        return container

    def record_call(self, function: Function, /, *args: Any, **kwargs: Any) -> Proxy:
        return self.tracer.create_proxy("call_function", function, args, kwargs)

    def record_wrapped(self, function: Function, /, *args: Any, **kwargs: Any) -> Proxy:
        proxy = self.record_call(function, *args, **kwargs)
        if not isinstance(function, type):
            proxy.node.meta["is_wrapped"] = True
        return proxy

    def call_with_texts(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def spelled(value: Any) -> Any:
            return self.spell_out(value) if isinstance(value, str | tuple) else value

        if isinstance(text := getattr(function, "__self__", None), str):
            function = getattr(spelled(text), function.__name__)
        return _C.watched(
            function, *map(spelled, args), **{k: spelled(v) for k, v in kwargs.items()}
        )

    def draw(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(method.__self__, "bit_generator", method.__self__)
        result = method(*args, **kwargs)
        if method.__name__ in ("seed", "setstate", "set_state"):
            self._seeded = [each for each in self._seeded if each is not owner]
            if method.__name__ == "seed" and self.is_fixed_seed(*args, *kwargs.values()):
                self._seeded.append(owner)
        if method.__name__ in _STATE_METHODS or any(each is owner for each in self._seeded):
            session.note_use(self.tracer, args)
            return result
        return session.note_changing(self.tracer, result, "random", owner)

    def receive(self, channel: Any, read: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = read(*args, **kwargs)
        if not is_users_file(sys._getframe(1).f_code.co_filename):
            return result
        if read.__name__.endswith(("into", "readv")):  # What becomes of a buffer is not followed.
            session.note_changing(self.tracer, None, "channel", channel)
        return session.note_changing(self.tracer, result, "channel", channel)

    def is_fixed_seed(self, *args: Any) -> bool:
        return any(arg is not None for arg in args) and not session.is_changing(self.tracer, args)

    def class_of(self, proxy: Proxy) -> type | None:
        """For `proxy.__class__`. None leaves it as it is."""
        is_asked_by_user = is_users_file(sys._getframe(1).f_code.co_filename)
        return self.decisions.type_of(proxy) if is_asked_by_user else None

    def match_class(self, proxy: Proxy, cls: type) -> type:
        """The class for a `case cls(...)` to test the proxy against."""
        if not isinstance(cls, type) or not self.decisions.is_instance(proxy, cls):
            return type(None)
        # Like a subclass of int, a built-in class binds the whole subject to its one pattern.
        fields = {"__match_args__": cls.__match_args__} if hasattr(cls, "__match_args__") else {}
        return _MatchesAll(cls.__name__, (int,), fields)

    def call_tensor_method(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = getattr(torch.Tensor, method.__name__)
        return self.tensors.call(function, (method.__self__, *args), kwargs)


class _MatchesAll(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return True


class _Whole:
    """Stands for a container in a comparison, which so becomes one node."""

    def __init__(self, decisions: Decisions, container: Any) -> None:
        self._record, self._container = decisions.record, container

    def __contains__(self, item: Any) -> bool:
        return bool(_C.unwatched(self._record, operator.contains, self._container, item))


def _comparison(function: Function) -> Callable[[_Whole, Any], Any]:
    return lambda whole, other: _C.unwatched(whole._record, function, whole._container, other)


_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
for _function in _COMPARISONS:
    setattr(_Whole, f"__{_function.__name__}__", _comparison(_function))


def _on_proxy(handler: Handler) -> Handler:
    """For a function that means nothing special unless its first argument is itself a proxy."""

    def handle(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Proxy):
            return handler(policy, function, *args, **kwargs)
        return _C.watched(function, *args, **kwargs)

    return handle


def _is_called_by_user() -> bool:
    """For a handler. torch's own code must go on seeing that a proxy is no tensor."""
    return not is_pytorchs_file(sys._getframe(3).f_code.co_filename)


def _type(policy: Policy, function: Function, proxy: Proxy) -> type:
    return policy.decisions.type_of(proxy) if _is_called_by_user() else type(proxy)


def _id(policy: Policy, function: Function, proxy: Proxy) -> int:
    return policy.decisions.address_of(proxy) if _is_called_by_user() else id(proxy)


def _map(policy: Policy, function: Function, each: Function, *iterables: Any) -> Any:
    return _C.watched(map, policy.decisions.address_of if each is id else each, *iterables)


def _hasattr(policy: Policy, function: Function, proxy: Proxy, name: str) -> bool:
    is_annotation = name in vars(proxy) or name in ("node", "tracer")
    if is_annotation or not _is_called_by_user():
        return hasattr(proxy, name)
    return policy.decisions.has_attribute(proxy, name)


def _getattr(policy: Policy, function: Function, proxy: Proxy, name: str, *default: Any) -> Any:
    if default and _is_called_by_user() and not policy.decisions.has_attribute(proxy, name):
        return default[0]
    return getattr(proxy, name, *default)


def _collect(policy: Policy, function: Function, proxy: Proxy, *rest: Any) -> Any:
    if policy.decisions.knows_length(proxy):
        return _C.watched(function, iter(proxy), *rest)
    return policy.record_call(function, proxy, *rest)


def _extreme(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _C.watched(function, *args, **kwargs) if kwargs else policy.record_call(function, *args)


def _compare(policy: Policy, function: Function, a: Any, b: Any) -> Any:
    is_whole = isinstance(a, (tuple, list)) and isinstance(b, (tuple, list))
    return policy.record_call(function, a, b) if is_whole else _C.watched(function, a, b)


def _as_assigned(policy: Policy, function: Function, result: Any, target: Any) -> Any:
    if isinstance(result, Proxy):
        result.node.meta["augmented"] = result.node.target
    return result


def _settled(policy: Policy, value: Any) -> Any:
    """For the arguments of calls that set or read a mode. They name a device or a dtype."""
    if not isinstance(value, Proxy):
        return value
    if isinstance(value, Attribute) and value.attr == "type":
        devices = (tensor.device.type for tensor in policy.tracer.root.parameters())
        return policy.decisions.settle(value, str, guess=next(devices, "cpu"))
    return policy.decisions.settle_constant(value)


def _with_settled(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    settle = functools.partial(_settled, policy)
    return _C.watched(function, *map(settle, args), **{k: settle(v) for k, v in kwargs.items()})


def _read_mode(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(_settled(policy, arg) for arg in (*args, *kwargs.values()))
    result = function(*args)
    if is_users_file(sys._getframe(1).f_code.co_filename):
        policy.decisions.assume_result((function, *args), result, function.__name__)
    return result


def _read_setting(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's own code counts too: a block that chooses kernels puts back what it has read."""
    call = args if function is read_setting else (function.__name__, *args, *kwargs.values())
    result = read_setting(*call)
    policy.decisions.assume_result((read_setting, *call), result, f"torch._C.{call[0]}")
    return result


def _change_setting(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = args if function is change_setting else (function.__name__, *args)
    call = tuple(_settled(policy, arg) for arg in call)
    result = change_setting(*call, **kwargs)
    policy.record_call(change_setting, *call, **kwargs)
    return result


def _hook_saved_tensors(policy: Policy, function: Function, pack: Any, unpack: Any) -> Any:
    """PyTorch's own hooks only move the tensors."""
    if getattr(pack, "__module__", None) != torch.autograd.graph.__name__:
        raise refusal("saved")
    return function(pack, unpack)


def _change_mode(policy: Policy, function: Function, /, *args: Any) -> Any:
    """For the nodes of a graph that is being traced again."""
    saved = function(*args)
    if saved is None:
        session.exit_mode(policy.tracer, policy)
    else:
        session.enter_mode(policy.tracer, policy, args[0] if isinstance(args[0], str) else None)
    return saved


def _make_tensor(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if _C.find_proxy((args, kwargs)) is not None:
        return policy.record_call(function, *args, **kwargs)
    session.note_use(policy.tracer, args)
    result = function(*args, **kwargs)
    if not any(isinstance(arg, torch.Tensor) for arg in args):
        policy.tensors.note_made(result)
    return result


def _checkpoint(
    policy: Policy, checkpoint: Function, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """It differs from a plain call only in its use of memory."""
    options = {"preserve_rng_state", *inspect.signature(checkpoint).parameters}
    return _C.watched(function, *args, **{k: v for k, v in kwargs.items() if k not in options})


def _add_hook(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    raise refusal("hook")


def _changing(reason: str) -> Handler:
    """For a function whose result changes by itself. Timeouts and profilers use them too."""

    def handle(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not is_users_file(sys._getframe(1).f_code.co_filename):
            return function(*args, **kwargs)
        return session.note_changing(policy.tracer, function(*args, **kwargs), reason, None)

    return handle


def _date(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ not in ("now", "utcnow", "today"):
        return function(*args, **kwargs)
    return session.note_changing(policy.tracer, function(*args, **kwargs), "clock", None)


def _next(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    item = _C.watched(function, *args, **kwargs)
    if not is_users_file(sys._getframe(1).f_code.co_filename):
        return item
    return session.note_changing(policy.tracer, item, "iterator", args[0])


def _make_generator(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    generator = function(*args, **kwargs)
    if function is random.SystemRandom or not policy.is_fixed_seed(*args, *kwargs.values()):
        policy.unseeded.append(generator)
    return generator


def _unwatched(policy: Policy, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _table(*rows: tuple[Iterable[Any], Handler]) -> dict[int, Handler]:
    return {id(key): handler for keys, handler in rows for key in keys}


_WITH_PROXIES = _table(
    ((len, int, float, bool, str, operator.not_), _on_proxy(Policy.record_call)),
    ((torch.Size, torch.finfo, torch.iinfo, operator.contains), Policy.record_call),
    ((list, tuple, sum, any, all), _on_proxy(_collect)),
    ((min, max), _extreme),
    (_COMPARISONS, _compare),
    ((isinstance,), _on_proxy(lambda policy, _, *args: policy.decisions.is_instance(*args))),
    ((type,), _on_proxy(_type)),
    ((id,), _on_proxy(_id)),
    ((map,), _map),
    ((callable,), _on_proxy(lambda policy, _, proxy: policy.decisions.is_callable(proxy))),
    ((hasattr,), _on_proxy(_hasattr)),
    ((getattr,), _on_proxy(_getattr)),
    ((operator.is_,), lambda policy, _, a, b: policy.is_same(a, b)),
    ((operator.is_not,), lambda policy, _, a, b: not policy.is_same(a, b)),
    ((torch.autocast, torch.set_grad_enabled), _with_settled),
    ((as_assigned,), _as_assigned),
)

_GRAD_BLOCKS: tuple[Any, ...] = (torch.no_grad, torch.enable_grad, torch.inference_mode)
_ON_RETURN = _table(
    (
        [
            f.__code__
            for f in (*(cls.__enter__ for cls in _GRAD_BLOCKS), torch.set_grad_enabled.__init__)
        ],
        lambda policy, block: session.enter_mode(policy.tracer, block, None),
    ),
    (
        [torch.autocast.__enter__.__code__],
        lambda policy, block: session.enter_mode(policy.tracer, block, block.device),
    ),
    (
        [cls.__exit__.__code__ for cls in (*_GRAD_BLOCKS, torch.set_grad_enabled, torch.autocast)],
        lambda policy, block: session.exit_mode(policy.tracer, block),
    ),
)


# Those that models apply to sizes.
_pick_from_numpy = operator.attrgetter(
    "prod", "sqrt", "ceil", "floor", "log", "log2", "exp", "power", "maximum", "minimum"
)


def _numpy_functions() -> tuple[Function, ...]:
    return _pick_from_numpy(sys.modules["numpy"]) if "numpy" in sys.modules else ()


def _from_numpy_random(*names: str) -> list[Any]:
    if "numpy" not in sys.modules:
        return []
    return [getattr(sys.modules["numpy"].random, name) for name in names]


_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")


def _always() -> dict[int, Handler]:
    """A key may also be an object, for all of its methods."""
    torch_fx = sys.modules.get("torch.fx._symbolic_trace")
    flags = [getattr(torch_fx, name, None) for name in ("is_fx_tracing", "is_fx_symbolic_tracing")]
    makers = (random.Random, random.SystemRandom, *_from_numpy_random(*_NUMPY_MAKERS))
    return _constant_always() | _table(
        (makers, _make_generator), (filter(None, flags), lambda *_: True)
    )


@functools.cache
def _constant_always() -> dict[int, Handler]:
    names = ("enter_grad_mode", "exit_grad_mode", "enter_autocast", "exit_autocast")
    changes = [getattr(torch.ops.fxx, name) for name in names]
    getters, setters = (
        [vars(torch._C)[name] for name in each if name in vars(torch._C)]
        for each in ((*GETTER_OF.values(), "_get_deterministic_algorithms_warn_only"), GETTER_OF)
    )
    return _table(
        ((read_setting, *getters), _read_setting),
        ((change_setting, *setters), _change_setting),
        ((torch._C._autograd._push_saved_tensors_default_hooks,), _hook_saved_tensors),
        (
            (torch.is_grad_enabled, torch.is_autocast_enabled, torch.is_inference_mode_enabled),
            _read_mode,
        ),
        ((torch.get_autocast_dtype, torch.is_anomaly_enabled), _read_mode),
        ((*changes, *(change.default for change in changes)), _change_mode),
        ((torch.from_numpy, torch.Tensor, *torch._tensor_classes), _make_tensor),
        ((torch.manual_seed,), Policy.record_call),
        (
            (getattr(time, name + unit) for name in _CLOCKS for unit in ("", "_ns")),
            _changing("clock"),
        ),
        ((time.localtime, time.gmtime, time.strftime, time.ctime), _changing("clock")),
        ((os.times,), _changing("clock")),
        ((datetime.datetime, datetime.date), _date),
        ((os.urandom, uuid.uuid1, uuid.uuid4, torch.seed), _changing("random")),
        ((next,), _next),
        # What becomes of a message is no decision of the program's.
        ((logging.Logger._log,), _unwatched),
        ((nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook), _add_hook),
        ((torch.utils.checkpoint.checkpoint,), _checkpoint),
        # Libraries then avoid reading data, which examples do not have.
        (
            (torch.compiler.is_compiling, torch.compiler.is_exporting),
            lambda policy, function: bool(policy.decisions.values.examples) or function(),
        ),
    )
