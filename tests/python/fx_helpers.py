"""What the tests of tracing and of graphs share."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fxx
from fxx.proxy import TraceError
from helpers import assert_same


def rows(graph):
    return [(n.op, n.name, n.target, str(n.args), str(n.kwargs)) for n in graph.nodes]


def calls(gm):
    """The names of the targets of the calls, with a space between each two."""
    targets = [node.target for node in gm.graph.nodes if node.op.startswith("call")]
    return " ".join(getattr(target, "__name__", target) for target in targets)


def from_source(gm):
    """A copy whose forward is compiled from the generated source, and not assembled."""
    clone = copy.deepcopy(gm)
    clone.graph.on_generate_code(lambda _: lambda body: body)
    clone.recompile()
    return clone


def check(program, *inputs, **options):
    """Trace, and compare with eager on each input in turn: results, inputs and state.

    The generated source, and a trace of the traced module, must do the same.
    """
    gm = fxx.symbolic_trace(copy.deepcopy(program), **options)
    gm.graph.lint()
    for module in (from_source(gm), fxx.symbolic_trace(copy.deepcopy(gm)), copy.deepcopy(gm)):
        eager = copy.deepcopy(program)
        for args in inputs:
            ours, theirs = (
                copy.deepcopy(args if isinstance(args, tuple) else (args,)) for _ in "ab"
            )
            torch.manual_seed(1)
            actual = module(*ours)
            torch.manual_seed(1)
            assert_same(actual, eager(*theirs))
            assert_same(
                *([a for a in side if isinstance(a, torch.Tensor)] for side in (ours, theirs))
            )
        if isinstance(eager, nn.Module):
            state = eager.state_dict()
            shared = [name for name in module.state_dict() if name in state]
            assert_same(
                [module.state_dict()[name] for name in shared], [state[name] for name in shared]
            )
    return gm


def refusal(program, match, **options):
    with pytest.raises(TraceError, match=match) as caught:
        fxx.symbolic_trace(program, **options)
    return str(caught.value)


def rejects(gm, *args, match, **kwargs):
    with pytest.raises(AssertionError, match=match):
        gm(*args, **kwargs)


def repickled(thing):
    return pickle.loads(pickle.dumps(thing))


def script(module):
    """`torch.jit.script`. Where torch has none, the rest of the test is skipped."""
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no torch.jit.script")
    return torch.jit.script(module)
