"""What the tests share: wrapping functions as modules, and comparing with eager."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import fxx
from fxx.export import ExportError


def is_torch_before(version):
    return torch.__version__ < version


def peer_fails_before(version, reason):
    """For a case that PyTorch's own tool could not do yet."""
    return pytest.mark.xfail(is_torch_before(version), reason=reason, strict=True)


class Call(nn.Module):
    """A module whose forward is `fn`."""

    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args, **kwargs):
        return self.fn(*args, **kwargs)


class Stateful(nn.Module):
    """A module whose forward is `fn(self, x)`, with a parameter `w` and the given buffers."""

    def __init__(self, fn, **buffers):
        super().__init__()
        self.fn = fn
        self.w = nn.Parameter(torch.randn(3))
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.fn(self, x)


def export(model, *args, **kwargs):
    return fxx.export.export(model if isinstance(model, nn.Module) else Call(model), args, kwargs)


def operators(program):
    """The targets of the calls, as in `add.Tensor`, `relu`, `fxx.grad` or `getitem`."""
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    return [
        str(target).removeprefix("aten.").removesuffix(".default")
        if isinstance(target, torch._ops.OpOverload)
        else target.__name__
        for target in targets
    ]


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def other_values(tree):
    """Inputs like `tree` with other floating-point values."""
    return tree_map_only(
        torch.Tensor, lambda t: torch.randn_like(t) if t.is_floating_point() else t.clone(), tree
    )


def other_inputs(case):
    """Other values of the same shapes. Masks move their padding; sorted offsets stay."""

    def vary(tensor):
        if tensor.is_floating_point():
            return torch.randn_like(tensor) + 0.1
        return tensor.flip(0) if tensor.dim() > 1 else tensor

    return tree_map_only(torch.Tensor, vary, case.inputs(2, 16))


def check(model, *args, calls=3):
    """Export, and compare results and state with eager over several calls on new inputs."""
    model = model if isinstance(model, nn.Module) else Call(model)
    twin = copy.deepcopy(model)
    program = export(model, *args)
    module = program.module()
    for _ in range(calls):
        inputs = other_values(args)
        twin_inputs = copy.deepcopy(inputs)
        assert_same(module(*inputs), twin(*twin_inputs))
        assert_same(inputs, twin_inputs)
        assert_same(module.state_dict(), twin.state_dict())
    return program


def refusal(model, *args, match):
    with pytest.raises(ExportError, match=match) as caught:
        export(model, *args)
    return str(caught.value)


def input_grad(fn, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(fn(x).float().sum(), x)[0]


def run_python(source):
    """Run `source` in a new process, and return what it printed."""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
