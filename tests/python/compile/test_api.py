"""Compiled objects, their caches, and what they report."""

import copy
import gc
import os
import pickle
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fxx
from compile_helpers import (
    Backend,
    assert_same,
    cached_calls,
    check_one_graph,
    check_story,
    refusal,
    thrice,
    thrice_cached,
)
from fxx.compiler import CompileError, EagerWarning


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(3, 3), 2

    def forward(self, x):
        return self.layer(x) * self.gain

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state

    @fxx.compile(fullgraph=True)
    def twice(self, x):
        return self(self(x))


@fxx.compile
def decorated(x, *, gain=2):
    """Its docstring."""
    return x * gain


def test_decorator_keeps_the_function_and_binds_methods():
    x, net = torch.randn(3), Net()
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Its docstring.")
    assert_same(decorated(x, gain=3), x * 3)
    assert pickle.loads(pickle.dumps(decorated)) is copy.deepcopy(decorated) is decorated
    assert_same(thrice(net.twice, x), [net(net(x))] * 3)
    assert cached_calls(Net.twice) == 2


def test_module_has_the_originals_state():
    net, x = Net(), torch.randn(3)
    compiled = fxx.compile(net, fullgraph=True).double().float().eval()
    assert isinstance(compiled, fxx.compiler.CompiledModule)
    compiled.gain = 5
    assert (net.gain, net.training, compiled.layer) == (5, False, net.layer)
    assert_same(thrice_cached(compiled, x), [net(x)] * 3)
    assert_same(thrice_cached(compiled.forward, x), [net(x)] * 3)
    parent, other = nn.Sequential(compiled), nn.Sequential(Net())
    assert list(parent.state_dict()) == list(other.state_dict())
    parent.load_state_dict(other.state_dict())
    assert_same(thrice_cached(fxx.compile(parent, fullgraph=True), x), [other(x)] * 3)
    assert len(fxx.compile(other)) == 1
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'nope'"):
        _ = compiled.nope


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copy_of_a_module_is_compiled_and_independent(clone):
    compiled, x = fxx.compile(Net(), fullgraph=True), torch.randn(3)
    expected = compiled(x)
    twin = clone(compiled)
    compiled.layer.weight.data.zero_()
    assert_same(thrice_cached(twin, x), [expected] * 3)


def test_bad_arguments():
    with pytest.raises(TypeError, match="function or a module"):
        fxx.compile(3)
    with pytest.raises(TypeError, match="name or a callable"):
        fxx.compile(abs, backend=3)
    with pytest.raises(ValueError, match=r"no backend named 'nope'.*inductor"):
        fxx.compile(abs, backend="nope")
    with pytest.raises(TypeError, match="dynamic"):
        fxx.compile(abs, dynamic="yes")
    with pytest.raises(TypeError, match="missing 1 required positional argument"):
        decorated()


def test_refusal_has_the_cause_the_line_and_a_remedy():
    def route(x):
        if x.sum() > 0:
            return x
        return -x

    text = refusal(lambda x: route(x), torch.ones(2), match="values of a tensor")
    assert f"{__file__}:{route.__code__.co_firstlineno + 1} in " in text
    assert "route:  if x.sum() > 0:" in text
    assert "torch.where" in text
    assert fxx.explain(route)(torch.ones(2)).reasons == [text]


def test_explain_names_the_guard_behind_each_recompile():
    net = Net()
    explain = fxx.explain(net)
    first = explain(torch.ones(3))
    assert (first.graph_count, first.op_count, first.recompiles) == (1, 2, [])
    assert "self.gain == 2" in first.guards[0]
    net.gain = 3
    explain(torch.ones(3))
    explain(torch.ones(2, 3))
    with torch.no_grad():
        last = explain(torch.ones(2, 3))
    assert last.recompiles[0] == "self.gain == 2, but it is 3"
    assert last.recompiles[1].startswith("x is a tensor of size [3]")
    assert "grad mode" in last.recompiles[2]
    assert all(guard in str(last) for guard in last.recompiles)


@pytest.mark.parametrize("disable", [fxx.disable, torch.compiler.disable])
def test_disabled_function_is_never_captured(disable):
    calls = []
    hidden = disable(lambda x: calls.append(fxx.is_compiling()) or x + 1)
    backend = Backend()
    for fn in (lambda x: hidden(x) * 1, hidden):
        assert_same(
            thrice(fxx.compile(fn, backend=backend), torch.ones(1)), [torch.ones(1) + 1] * 3
        )
    assert (calls, backend.graphs) == ([False] * 6, 1)
    assert "add" not in backend.modules[0].code
    refusal(lambda x: hidden(x), torch.ones(1), match="marked with disable")
    layer = disable(nn.Tanh())
    refusal(lambda x: layer(x), torch.ones(1), match="marked with disable")


def test_is_compiling():
    fn = fxx.compile(lambda: (fxx.is_compiling(), torch.compiler.is_compiling()), fullgraph=True)
    assert thrice_cached(fn) == [(True, True)] * 3
    assert not fxx.is_compiling()


def test_reset_empties_every_cache():
    backend = Backend()
    fn = fxx.compile(torch.sin, backend=backend)
    thrice(fn, torch.ones(1))
    fxx.reset()
    thrice(fn, torch.ones(1))
    assert (backend.graphs, backend.runs) == (2, 4)


def test_cache_is_bounded():
    backend = Backend()
    fn = fxx.compile(lambda x, n: x * n, backend=backend, dynamic=False)
    with pytest.warns(EagerWarning, match="captured 32 times") as caught:
        assert [int(fn(torch.ones(()), n)) for n in range(50)] == list(range(50))
    assert (len(caught), backend.graphs) == (1, 32)
    fn(torch.ones(()), 0)
    assert backend.runs == 1


def test_cache_keeps_nothing_alive():
    fn = fxx.compile(lambda model, x: model(x), fullgraph=True)

    def use():
        class Local(Net):
            def forward(self, x):
                return super().forward(x) + table

        model, x, table = Local(), torch.ones(3), torch.ones(3)
        result = thrice_cached(fn, model, x)[-1]
        return [weakref.ref(o) for o in (model, model.layer.weight, x, table, result, Local)]

    for _ in range(40):  # Entries for classes that are gone make room.
        references = use()
        gc.collect()
        assert [reference() for reference in references] == [None] * 6


def test_compiled_module_is_freed_without_the_collector():
    compiled = fxx.compile(Net())
    thrice_cached(compiled, torch.ones(3))
    weight = weakref.ref(compiled.layer.weight)
    gc.disable()
    try:
        del compiled
        assert weight() is None
    finally:
        gc.enable()


def test_threads():
    net, log = Net(), []
    fn = fxx.compile(lambda x: (log.append(1), net(x))[1], fullgraph=True)

    def work(seed):
        for size in (1, 2, 3) * 20:
            x = torch.full((size, 3), float(seed))
            assert_same(fn(x), net(x), exact=False)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert len(log) == 360
    assert cached_calls(fn) >= 360 - 18
    assert gc.isenabled()


def test_interrupt_ends_a_capture():
    def spin(x, rounds):
        for _ in range(rounds):
            pass
        return x + 1

    fn = fxx.compile(spin)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            fn(torch.ones(1), 10**12)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert gc.isenabled()
    assert_same(thrice_cached(fn, torch.ones(1), 3), [torch.ones(1) + 1] * 3)


@pytest.mark.parametrize("version", [(3, 13, 0, "beta", 2), (3, 99, 0, "final", 0)])
def test_on_an_unsupported_python_it_warns_once_and_runs_eagerly(monkeypatch, version):
    monkeypatch.setattr(sys, "version_info", version)
    with pytest.warns(EagerWarning, match=f"Python 3.{version[1]}.0") as caught:
        compiled = [fxx.compile(torch.neg, fullgraph=True) for _ in range(2)]
    assert (len(caught), caught[0].filename) == (1, __file__)
    assert compiled == [torch.neg, torch.neg]


def test_under_a_debugger_it_warns_once_and_runs_eagerly():
    from fxx.compiler._support import warn_of_debugger

    warn_of_debugger.cache_clear()
    fn, entered = fxx.compile(lambda x: x + 1, fullgraph=True), []
    thrice_cached(fn, torch.ones(1))
    sys.settrace(lambda frame, event, arg: entered.append(frame.f_code.co_name))
    try:
        with pytest.warns(EagerWarning, match="debugger") as caught:
            thrice(fn, torch.ones(1))
    finally:
        sys.settrace(None)
    assert (len(caught), entered.count("<lambda>")) == (1, 3)


def test_module_made_in_a_call_between_calls_of_dynamo():
    layers, theirs = (
        nn.ModuleList([nn.ReLU(), nn.Tanh()]),
        torch.compile(torch.sin, backend="eager"),
    )
    compiled = fxx.compile(lambda x: layers[:1][0](x))
    for _ in range(4):
        x = theirs(torch.randn(3))
        assert torch.equal(compiled(x), x.relu())
    assert cached_calls(compiled) == 3


def test_module_made_in_a_call_after_dynamo_has_run():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))
    layers = nn.ModuleList([nn.Tanh(), nn.ReLU()])
    check_one_graph(lambda x: nn.Sequential(*layers[:1])(x))


def test_recursion_and_nesting():
    @fxx.compile
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    check_one_graph(lambda x: power(x, 3) + 1)


def test_modes_and_transforms_see_the_calls():
    def story(wrap):
        fn, x = wrap(lambda x: x.sin().sum() + torch.ones(()).is_meta), torch.randn(2, 3)
        plain = thrice(fn, x)
        with torch.device("meta"):
            on_meta = fn(x)
        return plain, on_meta, torch.vmap(fn)(x), torch.func.grad(fn)(x)

    check_story(story, captured=False)
    with FlopCounterMode(display=False), pytest.raises(CompileError, match="dispatch mode"):
        fxx.compile(abs, fullgraph=True)(1)


def test_export_and_tracing_look_through():
    net, x = Net(), torch.randn(3)
    outer = nn.Sequential(fxx.compile(nn.Linear(3, 3)), nn.Tanh())
    assert_same(fxx.export.export(outer, (x,)).module()(x * 2), outer(x * 2))
    assert_same(fxx.export.export(fxx.compile(net.layer), (x,)).module()(x * 2), net.layer(x * 2))
    assert_same(fxx.symbolic_trace(lambda x: decorated(x) + 1)(x), x * 2 + 1)


def test_backend_gets_a_torch_graph_and_may_run_it():
    def backend(gm, example_inputs):
        assert isinstance(gm, torch.fx.GraphModule)
        gm.graph.eliminate_dead_code()
        gm.recompile()
        gm(*example_inputs)
        return gm.forward

    def story(wrap):
        def fn(x):
            with torch.no_grad():
                y = x.add_(torch.rand(2)) * weight
            return y, y * weight

        x, weight = torch.zeros(2), torch.ones(2, requires_grad=True)
        return thrice(wrap(fn), x), x

    check_story(story, backend=backend)


def test_backend_sees_an_input_as_it_was_before_the_call_reshaped_it():
    shapes = []

    def backend(gm, example_inputs):
        shapes.append(example_inputs[0].shape)
        return gm

    def story(wrap):
        fn = wrap(lambda x: x.unsqueeze_(0) + 1)
        return [fn(torch.ones(2)) for _ in range(3)]

    check_story(story, backend=backend)
    assert shapes == [(2,)]


def test_failing_backend_raises_and_changes_nothing():
    log, x = [], torch.zeros(1)
    fn = fxx.compile(lambda x: log.append(x.add_(1)), backend=lambda gm, inputs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fn(x)
    assert (log, int(x)) == ([], 0)


@pytest.mark.filterwarnings("ignore")
def test_inductor(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def story(wrap):
        layer, total = nn.Linear(3, 3), torch.zeros(3)

        @wrap
        def fn(x):
            with torch.no_grad():
                total.add_(x * torch.tensor([1.0, 2.0, 3.0]))
            return layer(x).relu() + total

        results = [fn(torch.randn(3)) for _ in range(3)]
        return results, total

    check_story(story, backend="inductor")


def test_nodes_know_their_source_lines():
    def function(x):
        y = x.sin()
        return y.cos()

    (graph,) = fxx.explain(function)(torch.randn(3)).graphs
    calls = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    assert calls[0].stack_trace.strip().endswith("y = x.sin()")
