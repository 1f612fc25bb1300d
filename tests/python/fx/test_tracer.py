"""The options of tracing, examples, and subclasses of `Tracer`."""

import collections
import dataclasses
import functools
import math
import sys
import typing

import pytest
import torch
import torch.fx
from torch import nn

import fxx
from fx_helpers import calls, check, refusal, rejects, repickled, rows, script
from helpers import Call, assert_same

X = torch.randn(2, 3)


@fxx.wrap
def by_fxx(x):
    return x if x.sum() > 0 else -x


@torch.fx.wrap
def by_torch(x):
    return x if x.sum() > 0 else -x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(3, 3)
        self.gain = nn.Parameter(torch.randn(3))
        self.register_buffer("shift", torch.randn(3))

    def forward(self, x):
        return self.dense(x) * self.gain + self.shift


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Block(), nn.ModuleList([Block()])

    def forward(self, x: torch.Tensor, scale: float = 2.0) -> torch.Tensor:
        return self.a(self.b[0](self.a(x))) * math.sqrt(scale)


def test_wrapped_functions_are_nodes_only_for_proxies():
    gm = check(lambda x: by_torch(by_fxx(x)) * by_fxx(torch.ones(3)), X, -X)
    assert calls(gm) == "by_fxx by_torch mul"
    with pytest.raises(NotImplementedError, match="top level"):
        fxx.wrap("len")


def test_torchscript_function_is_a_node():
    def fold(x):
        return x if bool(x.sum() > 0) else -x

    scripted = script(fold)
    gm = fxx.symbolic_trace(lambda x: scripted(x) + 1)
    assert_same((gm(X), gm(-X)), (fold(X) + 1, fold(-X) + 1))


def custom_tracers(fx):
    class Leaves(fx.Tracer):
        def is_leaf_module(self, m, name):
            return name == "a"

    class Tags(fx.Tracer):
        def create_node(self, kind, target, args, kwargs, name=None, type_expr=None):
            return super().create_node(kind, target, args, kwargs, f"{kind}_node", type_expr)

    class Doubles(fx.Tracer):
        def call_module(self, m, forward, args, kwargs):
            return super().call_module(m, forward, args, kwargs) * len(self.path_of_module(m))

    class Arguments(fx.Tracer):
        def create_arg(self, a):
            return 1.5 if isinstance(a, torch.Tensor) else super().create_arg(a)

    class Proxies(fx.Tracer):
        def proxy(self, node):
            return Flipped(node, self)

    class Flipped(fx.Proxy):
        def __add__(self, other):
            return self - other

    class Reads(fx.Tracer):
        def getattr(self, attr, value, cache):
            return 3 if attr == "gain" else super().getattr(attr, value, cache)

    class Buffers(fx.Tracer):
        proxy_buffer_attributes = True

    return Leaves, Tags, Doubles, Arguments, Proxies, Reads, Buffers, fx.Tracer


@pytest.mark.parametrize("index", range(8))
def test_overrides_act_as_in_torch_fx(index):
    ours, theirs = (custom_tracers(fx)[index]() for fx in (fxx, torch.fx))
    model = Net()
    assert str(ours.trace(model)) == str(theirs.trace(model))
    assert list(ours.node_name_to_scope.values()) == list(theirs.node_name_to_scope.values())
    for mine, other in zip(ours.graph.nodes, theirs.graph.nodes, strict=True):
        assert mine.meta.get("nn_module_stack") == other.meta.get("nn_module_stack")


def test_to_bool_and_iter_can_be_overridden():
    class Decides(fxx.Tracer):
        def to_bool(self, obj):
            return False

        def iter(self, obj):
            return iter([obj[0], obj[1]])

    graph = Decides().trace(lambda x: x if x.sum() > 0 else torch.stack([*x]))
    assert calls(fxx.GraphModule({}, graph)) == "sum gt getitem getitem stack"


def test_options():
    tracer = fxx.Tracer()
    tracer.record_stack_traces = tracer.check_mutable_operations = True
    gm = fxx.GraphModule(model := Net(), tracer.trace(model))
    assert "code: return self.dense(x) * self.gain + self.shift" in gm.print_readable(False)
    with pytest.raises(fxx.proxy.TraceError, match="mutable operation"):
        tracer.trace(lambda x: torch.add(x, 1, out=x))


def test_methods_partials_and_replaced_forward():
    model = Net()
    model.forward = functools.partial(Net.forward, model, scale=9.0)
    for program in (model, Net().forward, functools.partial(torch.nn.functional.softmax, dim=0)):
        assert_same(fxx.symbolic_trace(program, example_inputs=(X,))(X), program(X))
    with pytest.raises(TypeError, match="needs a module or a function"):
        fxx.symbolic_trace(3)


class Pair(typing.NamedTuple):
    a: torch.Tensor
    b: int


@dataclasses.dataclass
class Record:
    value: torch.Tensor


def test_results_keep_their_classes():
    gm = fxx.symbolic_trace(lambda x: (Pair(x, 1), Record(x + 1), collections.OrderedDict(k=[x])))
    for module in (gm, repickled(gm), fxx.symbolic_trace(gm)):
        pair, record, mapping = module(X)
        assert (type(pair), type(record)) == (Pair, Record)
        assert_same((pair.a, record.value, mapping["k"]), (X, X + 1, [X]))
    refusal(lambda x: (x, object()), "argument of type: object")


class TestConcreteArguments:
    @staticmethod
    def choose(x, flag, extra=None):
        return x + 1 if flag and extra is None else x

    def test_value_is_fixed_and_checked(self):
        concrete = {"flag": True, "extra": None}
        gm = fxx.symbolic_trace(self.choose, concrete)
        theirs = torch.fx.symbolic_trace(self.choose, concrete)
        assert [n.op for n in gm.graph.nodes] == [n.op for n in theirs.graph.nodes]
        assert_same(gm(X, True), X + 1)
        rejects(gm, X, False, match="flag has been specialized to have value True")
        rejects(gm, X, True, 1, match="extra has been specialized")

    def test_containers_with_inputs_inside(self):
        def total(parts, x):
            return sum(parts.values()) * x

        gm = fxx.symbolic_trace(total, {"parts": {"a": fxx.PH, "b": fxx.PH}})
        assert [n.name for n in gm.graph.find_nodes(op="placeholder")] == [
            "parts_1",
            "parts_2",
            "x",
        ]
        for run in (gm, repickled(gm), fxx.Interpreter(gm).run, fxx.to_torch(gm)):
            assert run({"b": 1, "a": 2}, 3) == 9

    def test_unknown_name(self):
        with pytest.raises(TypeError, match="has 'flga', but the parameters are x, flag, extra"):
            fxx.symbolic_trace(self.choose, {"flga": True})


class TestExamples:
    def test_branch_is_settled_and_checked_and_other_sizes_stay_free(self):
        def fn(x):
            return x.t() if x.shape[0] < x.shape[1] else x

        gm = check(fn, X, torch.randn(4, 9), example_inputs=(X,))
        rejects(gm, X.t(), match="condition was True.*\n.*x.shape\\[0\\] < x.shape\\[1\\]")

    def test_loops(self):
        def fn(x, parts):
            rows = [row * i for i, row in enumerate(x)]
            return sum(rows) + sum(v[0] for _, v in parts.items()) * len([*range(x.shape[1])])

        parts = {"a": [X], "b": [-X]}
        gm = check(fn, (-X, parts), example_inputs=(X, parts))
        rejects(gm, torch.ones(3, 3), parts, match="this was 2")

    def test_sizes_after_layers_without_running_them(self):
        class Pooled(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(
                    nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.Dropout()
                )

            def forward(self, x):
                y = self.layers(x)
                return y.flatten(1) if y.shape[-1] == 3 else y

        model, x, state = Pooled(), torch.randn(2, 3, 8, 8), torch.get_rng_state()
        gm = fxx.symbolic_trace(model, example_inputs=(x,))
        assert model.layers[1].num_batches_tracked == 0
        assert torch.equal(torch.get_rng_state(), state)
        assert gm(x).shape == (2, 36)

    def test_arguments_left_out_keep_their_defaults(self):
        def fn(x, mask=None, bias=None, mode="add", **options):
            y = x if mask is None else x * mask
            return y + bias * options["gain"] if mode == "add" else y

        kwargs = {"bias": X, "mode": "add", "gain": 2}
        gm = fxx.symbolic_trace(Call(fn), example_inputs=(X,), example_kwargs=kwargs)
        assert_same(gm(X, **kwargs | {"gain": 3}), X * 4)
        rejects(gm, X, **kwargs | {"mode": "skip"}, match="traced for mode='add'")
        with pytest.raises(TypeError, match="positional"):
            fxx.symbolic_trace(fn, example_inputs=(X,), example_kwargs=kwargs)(X, X)

    def test_key_of_a_dict(self):
        gm = check(lambda x: x * {torch.float32: 2}.get(x.dtype, 3), X, example_inputs=(X,))
        rejects(gm, X.double(), match="was torch.float32")

    def test_branch_on_data_is_refused(self):
        refusal(lambda x: x if x.sum() > 0 else -x, "control flow", example_inputs=(X,))

    def test_bad_examples(self):
        with pytest.raises(TypeError, match="must be a tuple"):
            fxx.symbolic_trace(Net(), example_inputs=X)
        with pytest.raises(TypeError, match="lack the argument 'x'"):
            fxx.symbolic_trace(Net(), example_kwargs={"scale": 1.0})


def test_debugger_still_sees_the_lines():
    lines = []

    def debugger(frame, event, arg):
        if frame.f_code is fn.__code__ and event == "line":
            lines.append(frame.f_lineno - fn.__code__.co_firstlineno)
        return debugger

    def fn(x):
        y = x * len(x)
        sys.settrace(None)
        return y * len(y)

    outer = sys.gettrace()
    sys.settrace(debugger)
    try:
        gm = fxx.symbolic_trace(fn)
    finally:
        sys.settrace(outer)
    assert (lines, calls(gm)) == ([1, 2], "len mul len mul")


def test_trace_inside_a_trace():
    def fn(x):
        return fxx.symbolic_trace(lambda y: y * len(y))(x) + len(x)

    assert calls(check(fn, X)) == "len mul len add"


def test_long_function_with_wide_instructions():
    scope = {}
    body = "".join(f"    v{i + 1} = v{i} + {i}.5 + len(v0)\n" for i in range(400))
    exec(
        f"def fn(v0):\n    if v0 is not None:\n{body.replace('    ', '        ')}    return v400",
        scope,
    )
    assert len(rows(check(scope["fn"], X).graph)) == 1202


def test_a_module_with_concrete_containers_traces_again():
    def pick(use_left, pair):
        return pair["left"][1] if use_left else pair["right"]

    fixed = {"use_left": True, "pair": {"left": [fxx.PH, fxx.PH], "right": fxx.PH}}
    again = fxx.symbolic_trace(fxx.symbolic_trace(pick, concrete_args=fixed))
    assert again(True, {"left": [0, 1], "right": 2}) == 1


def test_concrete_args_give_the_number_of_star_args():
    def total(first, *others):
        return sum(others, first) * len(others)

    assert fxx.symbolic_trace(total, concrete_args=(fxx.PH,) * 3)(1, 2, 3) == 12
    assert fxx.symbolic_trace(total, concrete_args=(fxx.PH, 5, fxx.PH))(1, 5, 3) == 18


def test_a_cache_that_is_keyed_by_device():
    class Biased(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias, self.cache = torch.nn.Parameter(torch.randn(3)), {}

        def forward(self, x):
            if (key := str(x.device)) not in self.cache:
                self.cache[key] = self.bias.detach() * 2
            return x + self.cache[key]

    model, x = Biased(), torch.randn(3)
    expected = model(x)
    traced = fxx.symbolic_trace(model)
    assert torch.equal(traced(x), expected)
    with pytest.raises(AssertionError, match=r"[Tt]race"):
        traced(x.to("meta"))
