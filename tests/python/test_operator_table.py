"""The table of what operators write, alias and draw, against what they really do."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fxx import _C
from helpers import is_torch_before

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


def plain_tensors(tree):
    tensors = [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]
    return [t for t in tensors if t.layout == torch.strided and t.numel() and not t.is_quantized]


def memory(tensor):
    return tensor.untyped_storage()._cdata


def bits(tensors):
    return [(t.shape, bytes(torch.cat([t.flatten()]).view(torch.uint8).numpy())) for t in tensors]


class Watcher(TorchDispatchMode):
    """Notes what each operator did that its schema hides, and whether fxx knew of it."""

    def __init__(self):
        super().__init__()
        self.calls, self.known, self.unknown = 0, set(), set()

    def note(self, op, effect, is_known):
        (self.known if is_known else self.unknown).add(f"{op} {effect}")

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, formals = kwargs or {}, op._schema.arguments
        values = (*args, *(kwargs.get(f.name, f.default_value) for f in formals[len(args) :]))
        claims = _C.call_effects(op.name(), values)
        read = {i: plain_tensors(v) for i, v in enumerate(values) if not formals[i].is_write}
        written = {memory(t) for i in claims["written"] for t in plain_tensors(values[i])}
        before, generator = {i: bits(read[i]) for i in read}, torch.get_rng_state()
        result = op(*args, **kwargs)
        self.calls += 1

        for i, tensors in read.items():
            if bits(tensors) != before[i]:
                self.note(op, f"writes {formals[i].name}", {*map(memory, tensors)} <= written)
        inputs = {memory(t) for tensors in read.values() for t in tensors} - written
        if any(memory(t) in inputs for t in plain_tensors(result)):
            self.note(op, "aliases", claims["may_alias"])
        if not torch.equal(torch.get_rng_state(), generator):
            self.note(op, "draws", claims["draws"])
        if claims["gives_contiguous"]:
            self.note(op, "is said to be contiguous", result.is_contiguous())
        return result


def fresh(value):
    return value.detach() if torch.is_tensor(value) else value


def watch(function, *args, **kwargs):
    """Under inference mode composite operators arrive whole, and otherwise their parts do."""
    watcher = Watcher()
    for whole in (True, False):
        given = fresh(args[0]), *args[1:]
        with torch.inference_mode(whole), watcher:
            function(*given, **kwargs)
    return watcher


def test_every_name_is_an_operator():
    operators = {n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")}
    operators |= {
        name.partition(".")[0] if "." in name else f"{name}.default" for name in operators
    }
    names = _C.operator_table()
    assert len(names) > 200
    in_some_versions = {"dim", "numel"} if is_torch_before("2.13") else {"align_tensors"}
    assert set(names) - operators <= in_some_versions


@pytest.mark.parametrize("entry", op_db, ids=lambda entry: entry.full_name)
@pytest.mark.sweep
def test_samples_do_nothing_that_the_table_lacks(entry):
    dtypes = entry.supported_dtypes("cpu")
    if not dtypes or entry.name.startswith("jiterator"):
        pytest.skip("it does not run on the CPU")
    dtype = torch.float32 if torch.float32 in dtypes else min(dtypes, key=str)
    ran = 0
    for sample in itertools.islice(entry.sample_inputs("cpu", dtype), 8):
        for variant in filter(None, (entry.op, entry.inplace_variant)):
            # An in-place variant may change the shape of its input.
            try:
                variant(fresh(sample.input), *sample.args, **sample.kwargs)
            except Exception:
                continue
            assert not watch(variant, sample.input, *sample.args, **sample.kwargs).unknown
            ran += 1
    assert ran


def test_operators_of_one_tensor_do_nothing_that_the_table_lacks():
    """Composite operators that have nothing to do tend to return their input."""
    known = set()
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd"):
        space, _, rest = name.partition("::")
        if space != "aten" or rest.startswith("_"):
            continue
        packet, _, overload = rest.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        needed = [str(f.type) for f in op._schema.arguments if not f.has_default_value()]
        if needed not in (["Tensor"], ["List[Tensor]"]) or op._schema.is_mutable:
            continue
        for x in (torch.rand(3), torch.rand(3, 3), torch.rand(1, 3, 3)):
            watcher = Watcher()
            # Most operators take only some of these ranks and dtypes.
            with (
                contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError),
                torch.inference_mode(),
                watcher,
            ):
                op(x if needed == ["Tensor"] else [x])
            assert not watcher.unknown
            known |= watcher.known
    assert {"aten.cartesian_prod.default aliases", "aten.to_dense.default aliases"} <= known


def statistics():
    return torch.zeros(3), torch.ones(3)


@pytest.mark.parametrize(
    ("function", "effect"),
    [
        (lambda x: F.batch_norm(x, *statistics(), training=True), "batch_norm.default writes"),
        (lambda x: F.instance_norm(x, *statistics()), "instance_norm.default writes"),
        (lambda x: torch.batch_norm_update_stats(x, *statistics(), 0.1), "stats.default writes"),
        (lambda x: torch.einsum("bii->bi", x), "einsum.default aliases"),
        (lambda x: torch.meshgrid(x[0, 0], x[0, 1], indexing="ij"), "meshgrid.indexing aliases"),
        (lambda x: F.dropout(x, training=False), "dropout.default aliases"),
        (lambda x: F.dropout(x), "dropout.default draws"),
        (
            lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
            "attention.default draws",
        ),
    ],
)
def test_hidden_effects_are_seen_and_known(function, effect):
    watcher = watch(function, torch.randn(2, 3, 3))
    assert not watcher.unknown
    assert any(effect in seen for seen in watcher.known)


def test_effects_that_are_switched_off_are_not_claimed():
    x = torch.randn(2, 3)
    arguments = (x, None, None, *statistics(), False, 0.1, 1e-5, False)
    assert _C.call_effects("aten::batch_norm", arguments)["written"] == []
    assert not _C.call_effects("aten::dropout", (x, 0.5, False))["draws"]
