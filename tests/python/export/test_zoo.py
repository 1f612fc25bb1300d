"""Real architectures: their graphs beside torch.export's, and their results beside eager's."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fxx
import zoo
from export_helpers import FORMS, assert_leaves_close, saved
from helpers import assert_same, operators, other_inputs

EXPORTABLE = [name for name in zoo.MODELS if name != "nn_transformer"]


@pytest.mark.parametrize("name", EXPORTABLE)
def test_model_equals_eager_and_has_torch_exports_operators(name):
    case = zoo.MODELS[name]()
    program = fxx.export.export(case.module, *case.inputs(2, 16))
    module = program.module()
    args, kwargs = other_inputs(case)
    with torch.no_grad():
        actual, expected = module(*args, **kwargs), case.module(*args, **kwargs)
        on_example = module(*case.inputs(2, 16)[0], **case.inputs(2, 16)[1])
    assert type(actual) is type(expected)
    assert_close(actual, expected)
    assert not torch.equal(tree_leaves(actual)[0], tree_leaves(on_example)[0])
    assert list(module.state_dict()) == list(case.module.state_dict())

    peer = torch.export.export(case.module, *case.inputs(2, 16))
    assert computing(operators(program)) == computing(peer_operators(peer.graph_module))


@pytest.mark.parametrize("name", zoo.MODELS)
@pytest.mark.sweep
def test_dynamic_model_in_every_form(name):
    case = zoo.MODELS[name]()
    call, shapes = case.inputs(2, 16), case.dynamic_shapes(fxx.export.Dim)
    draft = fxx.export.draft_export(case.module, *call, dynamic_shapes=shapes)
    modules = [draft.module()]
    program = draft
    if name in EXPORTABLE:
        program = fxx.export.export(case.module, *case.inputs(1, 16), dynamic_shapes=shapes)
    modules += [FORMS[form](program) for form in ("flat", "unflattened", "loaded_unflattened")]
    theirs = torch.export.load(saved(program))
    modules += [theirs.module(), fxx.export.load(saved(theirs, torch.export.save)).module()]
    with torch.no_grad():
        for args, kwargs in (case.inputs(3, 9), case.inputs(1, 21)):
            expected = case.module(*args, **kwargs)
            for module in modules:
                assert_leaves_close(module(*args, **kwargs), expected, rtol=1e-4, atol=1e-4)


def computing(names):
    """The two differ in how they spell blocks and checks, and in which no-ops they keep."""
    no_ops = (
        "fxx.",
        "_assert",
        "getitem",
        "contiguous",
        "alias",
        "slice",
        "detach",
        "lift_",
        "fill_",
        "copy_",
    )
    return [name for name in names if not name.startswith(no_ops)]


def peer_operators(module):
    """With the bodies of `no_grad` and autocast blocks in line."""
    names = []
    for node in module.graph.nodes:
        if node.op == "get_attr":
            names += peer_operators(getattr(module, node.target))
        elif isinstance(node.target, torch._ops.OpOverload):
            names.append(str(node.target).removeprefix("aten.").removesuffix(".default"))
    return names


def test_check_of_a_mask_is_refused():
    case = zoo.MODELS["nn_transformer"]()
    with pytest.raises(fxx.export.ExportError, match="_detect_is_causal_mask"):
        fxx.export.export(case.module, *case.inputs(2, 16))


@pytest.mark.parametrize("name", ["resnet18", "gpt2", "lstm_tagger"])
def test_gradients_in_training_mode_equal_eagers(name):
    case = zoo.MODELS[name]()
    module = fxx.export.export(case.module.train(), *case.inputs(2, 16)).module()
    args, kwargs = other_inputs(case)
    gradients = []
    for net in (module, case.module):
        torch.manual_seed(1)
        loss = tree_leaves(net(*args, **kwargs))[0].square().mean()
        gradients.append(torch.autograd.grad(loss, list(net.parameters())))
    assert_same(*gradients)


def test_language_model_on_the_meta_device():
    with torch.device("meta"):
        model = zoo.transformer("LlamaForCausalLM", num_hidden_layers=2).eval()
    ids = torch.zeros(1, 128, dtype=torch.long, device="meta")
    program = fxx.export.export(model, (ids,))
    assert operators(program).count("scaled_dot_product_attention") == 2
    assert program.module()(ids).logits.shape == (1, 128, model.config.vocab_size)
