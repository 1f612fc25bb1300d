"""Hands captured graphs to backends that were written for `torch.compile`.

A backend is first offered the whole graph. If it traces, and meets what cannot be traced, it gets
the pieces in between. Where sizes or numbers vary it gets symbols, and is called again only for
inputs that contradict what it assumed about them.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)

from fxx._C import Kernels
from fxx.compiler import _examples, _floats, _pieces
from fxx.compiler._calls import as_torch_module, is_wrapper, set_autocast
from fxx.compiler._errors import EagerWarning, FailedSpeculation, NeedsRealTensors
from fxx.graph import Graph

if TYPE_CHECKING:
    from fxx.compiler._symbolic import Variant, Varying

Compiler: TypeAlias = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]
Backend: TypeAlias = Compiler | str | None

MAX_VARIANTS = 8
_ALL_DIMENSIONS = -1
_CANNOT_TRACE = (
    NeedsRealTensors,
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)


_FREEZING = "fxx, freezing"  # Pickles hold it.
_OWN_KERNELS = {
    None: Kernels.FUSED,
    "fxx": Kernels.FUSED,
    "exact": Kernels.EAGER,
    _FREEZING: Kernels.FREEZING,
}
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _is_own(backend: Backend) -> bool:
    return backend in tuple(_OWN_KERNELS)


def kernels_of(backend: Backend) -> Kernels:
    """Those for the graphs that no other backend gets."""
    return next((each for name, each in _OWN_KERNELS.items() if name == backend), Kernels.EAGER)


def configure(backend: Backend, mode: str | None, options: dict[str, Any] | None) -> Backend:
    """The backend with the settings that `torch.compile` would hand it."""
    if mode is not None and options is not None:
        raise RuntimeError("compile takes either mode or options, and not both")
    if options is not None and not isinstance(options, dict):
        raise TypeError(f"options must be a dict, but got {options!r}")
    is_own = _is_own(backend)
    if (is_own or backend == "inductor") and mode is not None and mode not in _MODES:
        raise ValueError(f"there is no mode {mode!r}. There are {', '.join(_MODES)}")
    if kernels_of(backend) == Kernels.FUSED and options and options.get("freezing"):
        return _FREEZING
    settings = {"options": options} if options else {"mode": mode}
    if backend is None or is_own or settings.get("mode", "options") in (None, "default"):
        return backend
    return functools.partial(_with_settings, backend, settings)


def _with_settings(
    backend: Compiler | str, settings: dict[str, Any], gm: fx.GraphModule, inputs: list[Any]
) -> Any:
    """Pickles name this function."""
    if backend == "inductor":
        mode, options = settings.get("mode"), settings.get("options")
        return torch._TorchCompileInductorWrapper(mode, options, None)(gm, inputs)
    return (_look_up(backend) if isinstance(backend, str) else backend)(gm, inputs, **settings)


def adapt(backend: Backend) -> Callable[..., Callable[..., Any]] | None:
    """What the engine calls for each graph, or None for its own runtime."""
    if backend is None or _is_own(backend):
        return None
    compiler = _look_up(backend) if isinstance(backend, str) else backend
    if not callable(compiler):
        raise TypeError(f"backend must be a name or a callable, but got {backend!r}")
    checked = functools.partial(_checked, compiler)

    def compile_graph(
        graph: Graph, inputs: list[Any], varying: Varying, *, is_late: bool = False
    ) -> Callable[..., Any]:
        gm = as_torch_module(graph)
        if not is_late:  # The engine takes back whatever the backend does to the inputs.
            return _compile(checked, gm, inputs, varying)
        if any(map(is_wrapper, inputs)) and _examples.may_write(gm):
            return gm  # A trial could write to the user's own tensors, which have no stand-ins.
        with _examples.trial(gm):
            examples = _examples.stand_ins(inputs, writes=True, private=True)
            return _compile(checked, gm, examples, varying)

    return compile_graph


def _look_up(name: str) -> Compiler:
    from torch._dynamo.backends.registry import list_backends, lookup_backend
    from torch._dynamo.exc import InvalidBackend

    try:
        return lookup_backend(name)
    except InvalidBackend:
        known = ", ".join(list_backends())
        raise ValueError(f"there is no backend named {name!r}. PyTorch knows {known}") from None


def on_first_call(
    compiler: Callable[..., Callable[..., Any]], graph: Graph, *more: Any
) -> Callable[..., Any]:
    """Compile a graph only once there are examples of its inputs."""
    compiled: list[Callable[..., Any]] = []

    def run(*inputs: Any) -> Any:
        if not compiled:
            compiled.append(compiler(graph, list(inputs), *more, is_late=True))
        return compiled[0](*inputs)

    return run


def _checked(compiler: Compiler, gm: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    try:
        compiled = compiler(gm, inputs)
    except Exception as error:
        if _was_caused_by(error, FailedSpeculation):
            raise FailedSpeculation("this graph was captured for other sizes") from None
        raise
    if not callable(compiled):
        raise TypeError(f"a backend must return a callable, but {compiler!r} returned {compiled!r}")
    return compiled


def _was_caused_by(error: BaseException | None, kinds: type | tuple[type, ...]) -> bool:
    while error is not None and not isinstance(error, kinds):
        error = error.__cause__ or error.__context__
    return error is not None


def _compile(
    compiler: Compiler, gm: fx.GraphModule, inputs: Sequence[Any], varying: Varying
) -> Callable[..., Any]:
    if any(dimensions is not None for dimensions in varying):
        return _Variants(compiler, gm, inputs, varying)
    offered = _pieces.copy_of(gm)
    for node, tensor in zip(offered.graph.nodes, inputs, strict=False):
        node.meta["example_value"] = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
        )
    try:
        with _keeping_modes(gm):
            return compiler(offered, list(inputs))
    except Exception as error:
        return _compile_instead(error, compiler, gm, inputs, varying)


class _Variants:
    """What the backend has made of a graph, for each set of assumptions that inputs have met."""

    def __init__(
        self, compiler: Compiler, gm: fx.GraphModule, inputs: Sequence[Any], varying: Varying
    ) -> None:
        from fxx.compiler._symbolic import measure

        self._compiler, self._gm, self._varying = compiler, gm, list(varying)
        self._measure = measure
        self._writes = _examples.may_write(gm)
        self._first_sizes = [x.shape if isinstance(x, Tensor) else () for x in inputs]
        self._variants = [self._compile(_examples.stand_ins(inputs, self._writes))]
        self._may_compile = True

    def __call__(self, *inputs: Any) -> Any:
        numbers = self._measure(inputs, self._varying)
        for variant in self._variants:
            if variant.accepts(numbers):
                return variant.compiled(*inputs, *[numbers[i] for i in variant.sizes])
        return self._run_and_compile(inputs) if self._may_compile else self._gm(*inputs)

    def _run_and_compile(self, inputs: Sequence[Any]) -> Any:
        """The run comes first, so that inputs for which the graph fails cost no compilation."""
        examples = _examples.stand_ins(inputs, self._writes, private=self._writes)
        restore_modes = _save_modes(self._gm)
        results = self._gm(*inputs)
        if len(self._variants) >= MAX_VARIANTS:
            self._give_up(f"the backend has compiled it {MAX_VARIANTS} times")
            return results
        with _keeping_modes(self._gm), _examples.trial(self._gm):
            restore_modes()
            try:
                self._variants.append(self._compile(examples))
            except Exception as error:
                self._give_up(f"the backend raised {error!r}")
        return results

    def _give_up(self, reason: str) -> None:
        self._may_compile = False
        _warn(reason)

    def _compile(self, examples: Sequence[Any]) -> Variant:
        from fxx.compiler._symbolic import Variant, compile_variant

        varying = self._symbolic_dimensions(examples)
        try:
            with _keeping_modes(self._gm):
                gm, may_trace = _pieces.copy_of(self._gm), not _has_floats(self._gm, examples)
                return compile_variant(self._compiler, gm, examples, varying, may_trace)
        except Exception as error:
            return Variant(_compile_instead(error, self._compiler, self._gm, examples, varying))

    def _symbolic_dimensions(self, examples: Sequence[Any]) -> Varying:
        # Backends decide without a guard whether inputs that share their memory overlap.
        if self._writes and _examples.sharing(examples):
            return [dimensions and 0 for dimensions in self._varying]
        # Which sizes of a piece's inputs vary may show only when they do.
        varying = list(self._varying)
        for i, sizes in enumerate(self._first_sizes):
            if (known := varying[i]) is not None:
                changed = (1 << d for d, size in enumerate(sizes) if size != examples[i].shape[d])
                varying[i] = known | sum(changed)
        return varying


def _warn(reason: str) -> None:
    message = f"a graph runs without its backend for some inputs: {reason}"
    warnings.warn(message, EagerWarning, stacklevel=2)


def _has_floats(gm: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    return any(isinstance(x, float) for x in inputs) or _pieces.may_return_float(gm, inputs)


def _compile_instead(
    error: Exception,
    compiler: Compiler,
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    varying: Varying,
) -> Callable[..., Any]:
    """Raise the backend's error, unless it only shows that the backend traces."""
    if not _was_caused_by(error, _CANNOT_TRACE):
        raise error
    if _pieces.known_obstacles(gm, inputs) or _has_floats(gm, inputs):
        return _compile_for_tracer(compiler, gm, inputs, varying)
    with _keeping_modes(gm):
        obstacles = _pieces.first_obstacle(gm, inputs)
    if not obstacles:
        raise error
    return _compile_around(obstacles, compiler, gm, varying)


def _compile_for_tracer(
    compiler: Compiler, gm: fx.GraphModule, inputs: Sequence[Any], varying: Varying
) -> Callable[..., Any]:
    obstacles = _pieces.known_obstacles(gm, inputs)
    if obstacles or _pieces.may_return_float(gm, inputs):
        return _compile_around(obstacles, compiler, gm, varying)
    is_float = [isinstance(x, float) for x in inputs]
    if not any(is_float):
        return _compile(compiler, gm, inputs, varying)
    compiled = _compile(
        compiler,
        _pieces.without_floats(gm, inputs),
        [_floats.as_tensor(x) for x in inputs],
        [None if f else dimensions for f, dimensions in zip(is_float, varying, strict=True)],
    )
    return lambda *inputs: compiled(*map(_floats.as_tensor, inputs))


def _compile_around(
    obstacles: set[fx.Node], compiler: Compiler, gm: fx.GraphModule, varying: Varying
) -> Callable[..., Any]:
    known = {} if _examples.may_reshape(gm) else dict(zip(gm.graph.nodes, varying, strict=False))
    otherwise = _ALL_DIMENSIONS if any(varying) else 0

    def compile_piece(piece: fx.GraphModule, sources: list[fx.Node]) -> Callable[..., Any]:
        varying = [known.get(node, otherwise) for node in sources]
        writes = _examples.may_write(piece)
        by_kind: dict[Any, Callable[..., Any]] = {}

        def run_piece(*inputs: Any) -> Any:
            # For a whole graph, the engine's guards answer for these.
            kind = (
                tuple(
                    (x.dim(), x.requires_grad) if isinstance(x, Tensor) else type(x) for x in inputs
                ),
                writes and _examples.overlaps(inputs),
            )
            if kind not in by_kind:
                is_plain = all(isinstance(x, Tensor) or type(x) in (int, float) for x in inputs)
                if not is_plain or len(by_kind) >= MAX_VARIANTS:
                    return piece(*inputs)
                try:
                    examples = _examples.stand_ins(inputs, writes, private=writes)
                    with _examples.trial(gm):
                        by_kind[kind] = _compile_for_tracer(compiler, piece, examples, varying)
                except Exception as error:
                    results = piece(*inputs)  # Raises if the inputs are to blame.
                    by_kind[kind] = piece
                    _warn(f"the backend raised {error!r}")
                    return results
            return by_kind[kind](*inputs)

        return run_piece

    return _pieces.around(obstacles, gm, compile_piece).forward


def _save_modes(gm: fx.GraphModule) -> Callable[[], None]:
    """A function that restores the modes which the graph sets, and a trace of it sets too."""
    grad = torch.is_grad_enabled()
    devices = {str(node.args[0]) for node in gm.graph.nodes if node.target is set_autocast}
    autocast = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]

    def restore() -> None:
        torch._C._set_grad_enabled(grad)
        for device, enabled, dtype in autocast:
            set_autocast(device, dtype)
            torch.set_autocast_enabled(device, enabled)

    return restore


@contextlib.contextmanager
def _keeping_modes(gm: fx.GraphModule) -> Iterator[None]:
    restore = _save_modes(gm)
    try:
        yield
    finally:
        restore()
