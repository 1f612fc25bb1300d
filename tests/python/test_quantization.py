import copy
import io
import math
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils._pytree import tree_leaves

import fxx
from fx_helpers import script
from fxx.export import Dim
from fxx.quantization import Quantizer
from helpers import assert_same, other_values

CAPTURES = {
    "traced": lambda model, args: fxx.symbolic_trace(model),
    "exported": fxx.export.export,
    "decomposed": lambda model, args: fxx.export.export(model, args).run_decompositions(),
}
each_capture = pytest.mark.parametrize("capture", CAPTURES)


class Net(nn.Module):
    """A module whose forward is `fn(self, x)`. Tensors among its parts become parameters."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.fn(self, x)


def conv(inputs=4, outputs=4, kernel=3, padding=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=padding, **options)


def norm(channels=4, kind=nn.BatchNorm2d):
    layer = kind(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        nn.init.uniform_(tensor, -1, 1)
    layer.running_var.uniform_(0.5, 2)
    return layer


def convs(fn):
    return Net(fn, a=conv(), b=conv(), c=conv(), bn=norm())


def calibrated(captured, *args):
    quantizer = Quantizer(captured)
    for _ in range(8):
        quantizer.observe(other_values(args))
    return quantizer


def operators(module):
    calls = module.graph.find_nodes(op="call_function")
    return [str(node.target).removesuffix(".default") for node in calls]


def int8_layers(module):
    return sum(name in ("fxx_int8.conv", "fxx_int8.linear") for name in operators(module))


def assert_near(module, model, *args, **kwargs):
    actual, expected = (m(*copy.deepcopy(args), **kwargs) for m in (module, model))
    assert type(actual) is type(expected)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).norm() <= 0.04 * theirs.norm()


def check(model, shape, capture, layers):
    """Quantize, and compare with eager in eval mode on an input that was not observed."""
    x, state = torch.randn(shape), copy.deepcopy(model.state_dict())
    modes = [layer.training for layer in model.modules()]
    quantizer = calibrated(CAPTURES[capture](model, (x,)), x)
    module = quantizer.quantize()
    module.graph.lint()
    assert int8_layers(module) == layers
    assert sum(row.error is not None for row in quantizer.report()) == layers
    assert_near(module, copy.deepcopy(model).eval(), x)
    assert_same(model.state_dict(), state)
    assert [layer.training for layer in model.modules()] == modes
    return module


IMAGE = (2, 4, 9, 8)
LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1), (2, 4, 11)),
    "conv3d": (lambda: nn.Conv3d(2, 4, (1, 3, 2), padding=1, bias=False), (2, 2, 4, 5, 6)),
    "grouped": (lambda: conv(8, 16, groups=2, dilation=2), (2, 8, 7, 7)),
    "odd groups": (lambda: conv(6, 9, groups=3), (2, 6, 7, 7)),
    "depthwise": (lambda: conv(groups=4, stride=(2, 1)), IMAGE),
    "unbatched": (conv, IMAGE[1:]),
    "valid": (lambda: conv(padding="valid"), IMAGE),
    "same": (lambda: conv(padding="same", dilation=2), IMAGE),
    "same and uneven": (lambda: conv(kernel=(2, 3), padding="same"), IMAGE),
    "reflect": (lambda: conv(padding=(2, 1), padding_mode="reflect"), IMAGE),
    "circular": (lambda: conv(kernel=4, padding="same", padding_mode="circular"), IMAGE),
    "vector": (lambda: nn.Linear(64, 16), (64,)),
    "linear of rank 4": (lambda: nn.Linear(8, 5, bias=False), IMAGE),
    "parametrized": (lambda: nn.utils.parametrizations.weight_norm(conv()), IMAGE),
    "F.conv2d": (
        lambda: Net(lambda m, x: F.conv2d(x, m.w, stride=2), w=torch.randn(3, 4, 2, 2)),
        IMAGE,
    ),
    "keywords": (
        lambda: Net(lambda m, x: F.linear(input=x, weight=m.w.tanh()), w=torch.randn(3, 8)),
        IMAGE,
    ),
    "factored": (
        lambda: Net(
            lambda m, x: F.linear(x, m.u.sin() @ m.v), u=torch.randn(5, 2), v=torch.randn(2, 8)
        ),
        IMAGE,
    ),
    "matmul": (lambda: Net(lambda m, x: x @ m.w, w=torch.randn(8, 3)), IMAGE),
    "addmm": (
        lambda: Net(lambda m, x: torch.addmm(m.b, x, m.w), w=torch.randn(8, 3), b=torch.randn(3)),
        (16, 8),
    ),
}


@each_capture
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_kinds_of_layers(name, capture):
    build, shape = LAYERS[name]
    module = check(nn.Sequential(build()).eval(), shape, capture, layers=1)
    assert not list(module.parameters())


FUSED = {
    "norm and relu": lambda m, x: m.c(m.b(F.relu(m.bn(m.a(x)), inplace=True))),
    "residual": lambda m, x: m.c((m.bn(m.b(y := m.a(x).relu())) + y).relu_()),
    "signed residual": lambda m, x: m.c(torch.add(y := m.a(x), m.b(y))),
    "two branches": lambda m, x: m.c(m.a(x).add_(m.b(x))),
    "add to the residual": lambda m, x: m.c((y := m.a(x).relu_()).add_(m.b(y))),
    "relu6": lambda m, x: m.c(F.relu6(m.b(F.hardtanh(m.a(x), -0.5, 0.5)))),
    "pool": lambda m, x: m.c(F.max_pool2d(m.b(torch.max_pool2d(m.a(x), 3, 1, 1)).relu(), 2)),
    "dropout": lambda m, x: m.c(m.b(F.dropout(m.a(x), 0.5, m.training).clamp(min=0))),
}


@each_capture
@pytest.mark.parametrize("name", FUSED)
def test_fused_calls_leave_no_float_operator(name, capture):
    module = check(convs(FUSED[name]).eval(), IMAGE, capture, layers=3)
    assert not module.graph.find_nodes(op="call_module") + module.graph.find_nodes(op="call_method")
    floats = [name for name in operators(module) if not name.startswith("fxx_int8.")]
    assert floats == ["aten.contiguous"]
    assert operators(module).count("fxx_int8.quantize") == 1


def input_changes(m, x):
    y = m.a(x)
    x.mul_(-2)
    return y + x.sin(), m.b(x)


def residual_changes(m, x):
    r = x.cos()
    y = m.a(x) + r
    r.zero_()
    return m.b(y.relu()), r


def write_shows_through_a_view(m, x):
    r = x.cos()
    view = r[0]
    r.add_(m.a(x))
    return m.b(r), view


def relu_as_a_statement(m, x):
    y = m.a(x)
    before = m.b(y)
    y.relu_()
    return before, y


HAZARDS = {
    "input changes": input_changes,
    "residual changes": residual_changes,
    "write shows through a view": write_shows_through_a_view,
    "relu as a statement": relu_as_a_statement,
    "adds to its input": lambda m, x: (m.b(x.add_(m.a(x))), x),
    "several users": lambda m, x: {"y": (y := m.a(x)), "z": m.b(m.bn(y).relu())},
    "added to itself": lambda m, x: m.b((y := m.a(x)) + y),
    "scaled add": lambda m, x: m.b(torch.add(m.a(x), x, alpha=3) + 1),
    "broadcast add": lambda m, x: m.b(m.a(x.mean((2, 3), keepdim=True)) + x),
    "add of doubles": lambda m, x: m.b(x) * (m.a(x) + x.double()),
    "views": lambda m, x: (m.a(x).view(2, -1), m.b(x).sigmoid().view(-1)),
    "view of channels last": lambda m, x: (
        m.b(m.a(x.contiguous(memory_format=torch.channels_last))).permute(0, 2, 3, 1).view(-1)
    ),
    "pool with a ceiling": lambda m, x: m.b(F.max_pool2d(m.a(x), 2, ceil_mode=True)),
    "pool with two readers": lambda m, x: (y := F.max_pool2d(m.a(x), 2), m.b(y)),
    "norm by the batch": lambda m, x: m.b(F.batch_norm(m.a(x), None, None, training=True)),
    "sizes": lambda m, x: m.b(y := m.a(x)).reshape(y.size(0), -1),
}


@each_capture
@pytest.mark.parametrize("name", HAZARDS)
def test_what_must_not_be_fused(name, capture):
    check(convs(HAZARDS[name]).eval(), IMAGE, capture, layers=2)


@each_capture
@pytest.mark.parametrize("shape", [(16, 8), (4, 8, 8)])
def test_a_norm_after_a_linear_layer_is_fused_only_along_its_features(shape, capture):
    model = nn.Sequential(nn.Linear(8, 8), norm(8, nn.BatchNorm1d)).eval()
    module = check(model, shape, capture, layers=1)
    assert bool(list(module.parameters())) == (len(shape) == 3)


@each_capture
def test_the_calls_of_a_shared_layer_share_one_weight(capture):
    module = check(convs(lambda m, x: m.a(m.bn(m.a(x)) * 9)).eval(), IMAGE, capture, layers=2)
    assert sum(tensor.dtype == torch.int8 for tensor in module.buffers()) == 1


def test_a_residual_may_broadcast_later():
    model = convs(lambda m, x: m.a(x[:1]) + x).eval()
    assert_near(check(model, (1, 4, 9, 8), "traced", layers=1), model, torch.randn(IMAGE))


class Doubling(nn.Conv2d):
    __module__ = "torch.nn.modules.conv"  # The tracer takes it for a leaf.

    def forward(self, x):
        return 2 * super().forward(x)


def test_the_report_has_a_row_for_each_layer():
    hooked = conv()
    hooked.register_forward_hook(lambda layer, args, result: -result)
    model = Net(
        lambda m, x: F.conv2d(m.rest(m.bn(m.a(x)).relu()), x[:, :, :2, :2]),
        a=conv(),
        bn=norm(),
        rest=nn.Sequential(hooked, Doubling(4, 4, 1), nn.ConvTranspose2d(4, 4, 1), conv()),
    ).eval()
    x = torch.randn(IMAGE)
    quantizer = calibrated(fxx.symbolic_trace(model), x)
    assert_near(quantizer.quantize(), model, x)
    first, *floats, last, dynamic = report = quantizer.report((x,))
    assert [row.name for row in report] == ["a", *(f"rest.{i}" for i in range(4)), "conv2d"]
    assert first.note == "batch_norm, relu"
    assert 0 < first.error == pytest.approx(first.total_error)
    assert 0 < last.error < 0.03
    assert all(row.error is None for row in (*floats, dynamic))
    for text in ("hooks", "transposed", "not constant", f"{last.error:.2%}"):
        assert text in str(report)


def test_the_total_error_is_that_of_the_module():
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()).eval(), torch.randn(IMAGE)
    quantizer = calibrated(fxx.export.export(model, (x,)), x)
    error = (quantizer.quantize()(x) - model(x)).norm() / model(x).norm()
    report = quantizer.report((x,))
    assert [row.name for row in report] == ["0", "2"]
    assert report[-1].total_error == pytest.approx(error.item(), rel=1e-3)


@each_capture
@pytest.mark.filterwarnings("error:.*random numbers")
def test_training_mode(capture):
    def forward(m, x):
        y = m.drop(m.bn(m.a(x))).relu()
        y = torchvision.ops.stochastic_depth(y, 0.5, "row", m.training)
        y = timm.layers.drop_path(y, 0.5, m.training)
        return m.b(F.dropout(y, 0.5, training=m.training))

    model = Net(forward, a=conv(), b=conv(), bn=norm(), drop=nn.Dropout())
    module, x = check(model, IMAGE, capture, layers=2), torch.randn(IMAGE)
    assert not list(module.parameters())
    assert_same(module.eval()(x), module(x))
    with pytest.raises(AssertionError, match="quantized for inference"):
        module.train()(x)


@pytest.mark.parametrize("capture", ["exported", "decomposed"])
def test_attention_in_training_mode(capture):
    check(nn.TransformerEncoderLayer(32, 4, 64, 0.3, batch_first=True), (4, 10, 32), capture, 4)


def test_noise_that_was_captured_in_training_mode_is_warned_of():
    model = convs(lambda m, x: m.a(x + torch.randn_like(x) if m.training else x))
    with pytest.warns(UserWarning, match="still draws random numbers"):
        Quantizer(fxx.symbolic_trace(model))


@each_capture
def test_state_starts_as_the_models(capture):
    model = Net(lambda m, x: m.a(x) * m.calls.add_(1), a=conv()).eval()
    model.register_buffer("calls", torch.zeros(()))
    module, x = check(model, IMAGE, capture, layers=1), torch.randn(IMAGE)
    model.calls += 1
    assert_near(module, model, x)


def test_a_weight_that_changes_stays_float():
    model = Net(lambda m, x: F.linear(m.a(x), m.w.mul_(2)), a=conv()).eval()
    model.register_buffer("w", torch.randn(3, 8))
    check(model, IMAGE, "traced", layers=1)


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, pair, scale=2, *, extra):
        return {"sum": self.a(pair[0]) * scale + self.b(extra["x"] + pair[1])}


@pytest.mark.parametrize("is_traced", [True, False])
def test_keywords_and_containers(is_traced):
    model, x = Containers().eval(), torch.randn(64, 8)
    args, kwargs = ([x, x],), {"extra": {"x": x}}
    captured = fxx.symbolic_trace(model) if is_traced else fxx.export.export(model, args, kwargs)
    quantizer = Quantizer(captured)
    quantizer.observe(*other_values((args, kwargs)))
    module = quantizer.quantize()
    assert int8_layers(module) == 2
    assert_near(module, model, *other_values(args), **other_values(kwargs))


def reloaded(save, load, value):
    save(value, file := io.BytesIO())
    file.seek(0)
    return load(file)


@each_capture
def test_resnet(capture):
    model, x = torchvision.models.resnet18(num_classes=10), torch.randn(2, 3, 32, 32)
    module = check(model, x.shape, capture, layers=21)
    assert not any(tensor.is_quantized for tensor in module.state_dict().values())
    program = reloaded(fxx.export.save, fxx.export.load, fxx.export.export(module, (x,)))
    assert int8_layers(program) == 21
    for twin in (program.module(), program.run_decompositions().module(), copy.deepcopy(module)):
        assert_same(twin(x), module(x))


def small_net():
    layers = conv(padding_mode="reflect"), norm(), nn.ReLU6(), nn.MaxPool2d(2), conv(stride=2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 8)).eval()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_result_scripts_pickles_and_compiles():
    module, x = check(small_net(), IMAGE, "traced", layers=3), torch.randn(IMAGE)
    for twin in (
        reloaded(torch.save, lambda file: torch.load(file, weights_only=False), module),
        fxx.compile(module, fullgraph=True),
        fxx.symbolic_trace(module),
        torch.export.export(module, (x,)).module(),
    ):
        assert_same(twin(x), module(x))
    twin = script(module)
    assert_same(reloaded(torch.jit.save, torch.jit.load, twin)(x), module(x))


def test_the_state_dict_holds_all_that_was_calibrated():
    x = torch.randn(IMAGE)
    first, second = (check(small_net(), IMAGE, "traced", layers=3) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert_same(second(x), first(x))


def test_dynamic_sizes():
    model, x = small_net(), torch.randn(2, 4, 16, 16)
    shapes = {"input": {0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}}
    module = calibrated(fxx.export.export(model, (x,), dynamic_shapes=shapes), x).quantize()
    program = fxx.export.export(module, (x,), dynamic_shapes=shapes)
    program = reloaded(fxx.export.save, fxx.export.load, program)
    for other in (torch.randn(5, 4, 23, 12), torch.randn(3, 4, 16, 41)):
        assert_near(module, model, other)
        assert_same(program.module()(other), module(other))
    with pytest.raises(fxx.export.InputError):
        module(x[:, :3])


def test_the_callers_modes_do_not_matter():
    model, x = small_net(), torch.randn(IMAGE)
    with torch.inference_mode(), torch.autocast("cpu"):
        module = calibrated(fxx.symbolic_trace(model), x).quantize()
    assert int8_layers(module) == 3
    assert_near(module, model, x)


def test_observing_goes_on_after_quantizing():
    model, x = nn.Sequential(conv()), torch.randn(IMAGE)
    quantizer = calibrated(fxx.symbolic_trace(model), x)
    before = (first := quantizer.quantize())(x)
    quantizer.observe((x * 50,))
    assert_near(quantizer.quantize(), model, x * 50)
    assert_same(first(x), before)


@pytest.mark.parametrize("value", [0, 1, -3, 1e-42, 1e30])
def test_constant_calibration_data(value):
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()), torch.full(IMAGE, float(value))
    quantizer = Quantizer(fxx.symbolic_trace(model))
    quantizer.observe((x,))
    actual, expected = quantizer.quantize()(x).double(), model(x).double()
    assert (actual - expected).norm() < 0.04 * expected.norm()


def test_values_that_are_not_finite_are_passed_over():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(64, 8)
    quantizer = Quantizer(fxx.symbolic_trace(model))
    quantizer.observe((x[:0],))
    quantizer.observe((x * torch.nan,))
    with pytest.raises(ValueError, match="no finite number"):
        quantizer.quantize()
    x[0, 0], x[1, 1] = torch.nan, torch.inf
    quantizer.observe((x,))
    assert_near(quantizer.quantize(), model, torch.randn(64, 8))


@each_capture
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_gives_no_score(capture, value):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(64, 8)
    quantized = calibrated(CAPTURES[capture](model, (x,)), x).quantize()
    x[5, 5] = value
    with pytest.raises(RuntimeError, match="NaN or an infinity"):
        quantized(x)


@pytest.mark.parametrize(
    ("layer", "batch", "other"),
    [(nn.Linear(4, 4), (64, 4), (2, 4, 4)), (nn.Conv1d(4, 4, 1), (16, 4, 4), (4, 4))],
)
def test_a_folded_batch_norm_checks_the_rank(layer, batch, other):
    """At the other rank, the norm's channels are not the layer's."""
    model = nn.Sequential(layer, norm(kind=nn.BatchNorm1d)).eval()
    quantized = calibrated(fxx.symbolic_trace(model), torch.randn(batch)).quantize()
    assert_near(quantized, model, torch.randn(batch))
    with pytest.raises(AssertionError, match=f"must have {len(batch)} dimensions"):
        quantized(torch.randn(other))
    quantized = calibrated(fxx.symbolic_trace(model), torch.randn(other)).quantize()
    assert_near(quantized, model, torch.randn(other))


def test_a_model_that_is_not_float32_is_warned_of():
    model, x = nn.Sequential(conv()).double(), torch.randn(IMAGE).double()
    with pytest.warns(UserWarning, match="every layer stays float.*float32"):
        assert_same(calibrated(fxx.symbolic_trace(model), x).quantize()(x), model(x))
    with warnings.catch_warnings(action="error"):
        assert_same(calibrated(fxx.symbolic_trace(nn.ReLU()), x).quantize()(x), x.relu())


def test_misuse():
    with pytest.raises(TypeError, match=r"Capture the model with fxx\.symbolic_trace"):
        Quantizer(small_net())
    quantizer, x = Quantizer(fxx.symbolic_trace(small_net())), torch.randn(IMAGE)
    with pytest.raises(TypeError, match=r"tuple such as \(x,\)"):
        quantizer.observe(x)
    with pytest.raises(RuntimeError, match="channels"):
        quantizer.observe((x[:, :3],))
    for method in (quantizer.quantize, quantizer.report):
        with pytest.raises(RuntimeError, match=r"Call observe\(args\)"):
            method()
    quantizer.observe((x,))
    with pytest.raises(RuntimeError, match="takes float32"):
        quantizer.quantize()(x.double())


def residual_block(self, x):
    skip = self.a(x).relu()
    y = (self.bn(self.b(skip)) + skip).relu()
    return self.head(F.max_pool2d(y, 2).mean((2, 3)))


@pytest.mark.parametrize("capture", ["traced", "exported"])
def test_lowering_plans_the_layers(capture):
    model = Net(residual_block, a=conv(), b=conv(), bn=norm(), head=nn.Linear(4, 3)).eval()
    x = torch.randn(2, 4, 8, 8)
    quantized = calibrated(CAPTURES[capture](model, (x,)), x).quantize()
    lowered = fxx.lower(quantized, (x,))
    assert lowered.plan().count("int8 layer, packed") == 3
    inputs = [torch.randn_like(x) for _ in range(3)]
    expected = [quantized(x) for x in inputs]
    for buffer in quantized.buffers():
        buffer.data.zero_()
    torch.testing.assert_close([lowered(x) for x in inputs], expected)
    with pytest.raises(RuntimeError, match="NaN or an infinity"):
        lowered(x / 0)


def test_an_int8_weight_written_through_data_is_packed_again():
    def quantized():
        quantizer = Quantizer(fxx.symbolic_trace(nn.Sequential(nn.Linear(8, 8))))
        quantizer.observe((x,))
        return quantizer.quantize()

    x = torch.randn(64, 8)
    module, other = quantized(), quantized()
    before = module(x)
    for own, new in zip(module.buffers(), other.buffers(), strict=True):
        own.data.copy_(new)
    assert torch.equal(module(x), other(x))
    assert not torch.equal(module(x), before)


@pytest.mark.parametrize("capture", ["traced", "exported"])
def test_int8_program_runs_in_onnx_runtime(capture):
    import onnxruntime

    def forward(self, x):
        y = F.max_pool2d(self.first(x).relu(), 2)
        return self.head(F.relu6(self.second(y) + y).mean((2, 3)))

    model = Net(forward, first=conv(), second=conv(groups=4), head=nn.Linear(4, 8)).eval()
    x, other = torch.randn(8, 4, 8, 8), torch.randn(3, 4, 8, 8)
    quantizer = Quantizer(CAPTURES[capture](model, (x,)))
    quantizer.observe((x,))
    quantized = quantizer.quantize()
    is_dynamic = capture == "traced"
    shapes = ({0: Dim.DYNAMIC},) if is_dynamic else None
    program = fxx.export.export(quantized, (x,), dynamic_shapes=shapes)
    theirs = fxx.to_torch(program)
    proto = torch.onnx.export(theirs, verbose=False).model_proto
    kinds = [node.op_type for node in proto.graph.node]
    assert {node.domain for node in proto.graph.node} == {""}
    assert kinds.count("QuantizeLinear") >= 3
    assert sum(t.data_type == t.INT8 for t in proto.graph.initializer) == 3

    other = other if is_dynamic else torch.randn_like(x)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    (actual,) = session.run(None, {session.get_inputs()[0].name: other.numpy()})
    expected = quantized(other)
    for result in (torch.from_numpy(actual), theirs.module()(other)):
        assert (result - expected).norm() < 0.01 * expected.norm()
    assert_same(program.module()(other), expected)


def outlier_net():
    """The middle layer reads one row that dwarfs the others, as after a language model's first."""
    model = Net(
        lambda m, x: m.head(m.block(m.first(x) * m.gains).tanh()),
        first=nn.Linear(16, 16),
        block=nn.Sequential(nn.Linear(16, 16, bias=False)),
        head=nn.Linear(16, 16),
        gains=torch.tensor([500.0] + [1] * 19).unsqueeze(1),
    )
    return model, torch.randn(20, 16)


def float_layers(captured, x, **options):
    quantizer = Quantizer(captured, **options)
    for _ in range(4):
        quantizer.observe(other_values((x,)))
    return quantizer, {row.name: row.note for row in quantizer.report() if row.error is None}


@pytest.mark.parametrize("capture", ["traced", "exported"])
def test_a_layer_that_would_ruin_the_model_stays_float(capture):
    model, x = outlier_net()
    captured = CAPTURES[capture](model, (x,))

    def error(quantizer):
        return (quantizer.quantize()(x) - model(x))[1:].norm() / model(x)[1:].norm()

    quantizer, floats = float_layers(captured, x)
    assert list(floats) == ["block.0"]
    assert "its error would be" in floats["block.0"]
    assert error(quantizer) < 0.05
    quantizer, floats = float_layers(captured, x, max_error=math.inf)
    assert not floats
    assert error(quantizer) > 0.3


@pytest.mark.parametrize("capture", ["traced", "exported"])
@pytest.mark.parametrize(
    ("names", "expected"),
    [("head", ["head"]), (["block", "first"], ["first", "block.0"]), (["*.0"], ["block.0"])],
)
def test_named_layers_stay_float(capture, names, expected):
    model, x = outlier_net()
    captured = CAPTURES[capture](model, (x,))
    quantizer, floats = float_layers(captured, x, keep_float=names, max_error=math.inf)
    assert list(floats) == expected
    weights = [t for t in quantizer.quantize().state_dict().values() if t.dtype == torch.int8]
    assert len(weights) == 3 - len(expected)


def test_a_name_of_no_layer_is_an_error():
    model, x = outlier_net()
    with pytest.raises(ValueError, match=r"'hea', which names no layer\. The first are 'first'"):
        float_layers(fxx.symbolic_trace(model), x, keep_float=["hea"])
