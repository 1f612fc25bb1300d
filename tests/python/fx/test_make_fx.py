"""`make_fx` against eager, and against PyTorch's."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental import proxy_tensor
from torch.testing import assert_close

import fxx
import zoo
from fxx.experimental.proxy_tensor import make_fx
from fxx.export import ExportError

aten = torch.ops.aten
# PyTorch turns `detach` into `alias`, and keeps questions about sizes.
IDLE = [
    getattr(aten, name).default
    for name in ("detach", "alias", "is_same_size", "_has_same_storage_numel")
]
MODES = pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])


def operators(gm):
    calls = (node for node in gm.graph.nodes if node.op == "call_function")
    return [node.target for node in calls if node.target not in IDLE]


def gradient(x, w):
    loss = F.gelu(x @ w).mul_(x.sum()).softmax(-1).prod()
    return torch.autograd.grad(loss, (x, w), create_graph=True)


def with_backward(x, w):
    leaf = w.detach().requires_grad_()
    F.layer_norm(x.detach() @ leaf, (3,)).exp().sum().backward()
    return leaf.grad


def autocast(x, w):
    with torch.autocast("cpu"):
        return F.linear(x, w)


def writes(x, w):
    y = torch.tensor([1.0, 2.0, 3.0]) * x
    y[0] += w[0]
    return {"parts": y.t().reshape(-1).split(4), "count": len(y), "top": [y.max(0).values]}


FUNCTIONS = [
    gradient,
    with_backward,
    autocast,
    writes,
    lambda x, w: torch.func.vmap(torch.func.grad(lambda row: (row @ w).sin().sum()))(x),
    lambda x, w: torch.func.jvp(lambda y: (y @ w).tanh(), (x,), (x.cos(),)),
    lambda x, w: torch.func.functionalize(lambda y: y.clone().add_(w[0]))(x),
    lambda x, w: w[x.argmax(1)] + x[x > -9].sum(),
]


def inputs():
    return torch.randn(2, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("mode", ["real", "fake"])
def test_graph_is_pytorchs_and_gives_eagers_results(function, mode):
    gm = make_fx(function, tracing_mode=mode)(*inputs())
    assert operators(gm) == operators(proxy_tensor.make_fx(function)(*inputs()))
    assert [node.name for node in gm.graph.nodes][:2] == ["x_1", "w_1"]
    for _ in range(2):
        given = inputs()
        assert_close(gm(*given), function(*given))


@pytest.mark.parametrize("name", ["resnet18", "llama", "lstm_tagger"])
def test_models(name):
    case = zoo.MODELS[name]()
    args, kwargs = case.inputs(2, 16)

    def function(args, kwargs):
        return case.module(*args, **kwargs)

    with torch.no_grad():
        gm = make_fx(function, _error_on_data_dependent_ops=name != "llama")(args, kwargs)
        for other in (case.inputs(2, 16), case.inputs(2, 16)):
            assert_close(gm(*other), function(*other))


@MODES
def test_decompositions(mode):
    table = {
        aten.silu.default: lambda x: x * x.sigmoid(),
        aten.cos.default: lambda _: NotImplemented,
    }
    gm = make_fx(lambda x: F.silu(x).cos(), table, mode)(torch.randn(3))
    assert operators(gm) == [aten.sigmoid.default, aten.mul.Tensor, aten.cos.default]
    assert_close(gm(x := torch.randn(3)), F.silu(x).cos())


@MODES
def test_weights_stay_live_and_nodes_have_shapes(mode):
    model = nn.Linear(3, 4)
    gm = make_fx(model, tracing_mode=mode)(torch.randn(2, 3))
    model.weight.data.mul_(2)
    assert_close(gm(x := torch.randn(2, 3)), model(x))
    (product,) = gm.graph.find_nodes(op="call_function", target=aten.addmm.default)
    assert product.meta["val"].shape[1] == 4


def test_inference_mode_opens_composite_operators_and_pre_dispatch_keeps_them():
    x, w = torch.randn(2, 3), torch.randn(4, 3)
    with torch.inference_mode():
        assert operators(make_fx(F.linear)(x, w)) == [aten.t.default, aten.mm.default]
    assert operators(make_fx(F.linear, pre_dispatch=True)(x, w)) == [aten.linear.default]


def test_symbolic_graph_suits_other_sizes():
    def function(x, n):
        return x.reshape(x.shape[0] * 2, -1) * n + x.sum().item()

    gm = make_fx(function, tracing_mode="symbolic")(torch.randn(3, 4), 5)
    assert_close(gm(x := torch.randn(5, 6), 7), function(x, 7))


@pytest.mark.parametrize(
    ("mode", "changes"), [("real", True), ("fake", False), ("symbolic", False)]
)
def test_only_the_real_mode_leaves_traces(mode, changes):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Dropout())
    x = -torch.rand(4, 3)
    before = copy.deepcopy((x, model[1].running_var, torch.get_rng_state()))
    make_fx(model, tracing_mode=mode)(x)
    after = x, model[1].running_var, torch.get_rng_state()
    assert [not torch.equal(*pair) for pair in zip(before, after, strict=True)] == [changes] * 3


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: 1 if x.sum() > 0 else 2,
        lambda x: x.tolist()[0],
        lambda x: float(x.numpy()[0]),
        lambda x: torch.zeros(3)[1:].add_(x[1:])._base.sum().item(),
        lambda x: torch.rand(()).item(),
    ],
)
def test_values_are_never_fixed(read):
    with pytest.raises(ExportError, match="would fix the example's values"):
        make_fx(lambda x: x * read(x))(torch.randn(3))
    assert "tolist" not in vars(torch.Tensor)
    assert torch._C._len_torch_dispatch_stack() == 0


def test_literals_may_be_read_and_constants_are_checked():
    gain = torch.tensor(2.0)
    gm = make_fx(lambda x: x * torch.arange(3).tolist()[2] * gain.item())(torch.randn(3))
    assert_close(gm(x := torch.randn(3)), x * 4)
    gain.add_(1)
    with pytest.raises(RuntimeError, match="another value"):
        gm(x)


def test_a_branch_that_was_allowed_is_checked():
    def function(x):
        return x.sin() if x.sum() > 0 else x.cos()

    gm = make_fx(function, _error_on_data_dependent_ops=False)(torch.rand(3))
    assert_close(gm(x := torch.rand(3)), x.sin())
    with pytest.raises(RuntimeError, match="another value"):
        gm(-x)


def test_arguments():
    def function(pair, scale):
        return pair["left"] * scale - pair["right"]

    x, y = torch.randn(2, 3)
    gm = make_fx(function)({"left": x, "right": x}, 2)
    assert isinstance(gm, fxx.GraphModule)
    assert_close(gm({"left": y, "right": x}, 2), y * 2 - x)
    with pytest.raises(Exception, match="another value of scale"):
        gm({"left": y, "right": x}, 3)


def test_a_result_that_hides_its_tensors_is_refused():
    class Box:
        def __init__(self, value):
            self.value = value

    with pytest.raises(ExportError, match="cannot return a Box"):
        make_fx(lambda x: Box(x + 1))(torch.ones(1))
