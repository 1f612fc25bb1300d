"""Every way to capture a model, and what must be as before once one has ended, however it ended."""

import contextlib
import gc
import io
import pickle
import sys

import torch
from torch import nn
from torch.testing import assert_close

import fxx
from compile_helpers import Backend, cached_calls
from fxx.export import Dim, draft_export, export, unflatten


class Net(nn.Module):
    """It has state to lose, and modes to leave behind."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("scale", torch.rand(4))
        self.eval()

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            scale = self.scale.exp()
        return (self.norm(self.layer(x)).relu() * scale).reshape(x.shape[0], 2, 2).contiguous()


def compiled(model, x, **options):
    module = fxx.compile(model, **options)
    for _ in range(20):  # Guards notice another thread's export, which then costs a capture.
        module(x)
        if cached_calls(module) > 0:
            return module
    raise AssertionError("no call came from the cache")


def compiled_with_breaks(model, x):
    def branching(x):
        for _ in range(2):
            with torch.no_grad():
                finite = bool(x.isfinite().all())
        return model(x) if finite else None

    return compiled(branching, x)


def reloaded(model, x):
    file = io.BytesIO()
    fxx.export.save(export(model, (x,)), file)
    return fxx.export.load(io.BytesIO(file.getvalue())).module()


CAPTURES = {
    "trace": lambda m, x: fxx.symbolic_trace(m, example_inputs=(x,)),
    "pickle": lambda m, x: pickle.loads(pickle.dumps(fxx.symbolic_trace(m, example_inputs=(x,)))),
    "export": lambda m, x: export(m, (x,)).module(),
    "dynamic": lambda m, x: export(m, (x,), dynamic_shapes=({0: Dim("batch")},)).module(),
    "strict": lambda m, x: export(m, (x,), strict=True).module(),
    "draft": lambda m, x: draft_export(m, (x,)).module(),
    "decompose": lambda m, x: export(m, (x,)).run_decompositions({}).module(),
    "unflatten": lambda m, x: unflatten(export(m, (x,))),
    "files": reloaded,
    "lower": lambda m, x: fxx.lower(m, (x,)),
    "compile": lambda m, x: compiled(m, x, fullgraph=True),
    "compile_dynamic": lambda m, x: compiled(m, x, dynamic=True),
    "compile_backend": lambda m, x: compiled(m, x, backend=Backend()),
    "compile_breaks": compiled_with_breaks,
}


def check_capture(name, model, device="cpu"):
    module = CAPTURES[name](model, torch.randn(3, 4, device=device))
    x = torch.randn(3, 4, device=device)
    assert_close(module(x), model(x))


def state_of_thread():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.compiler.is_compiling(),
        torch.compiler.is_exporting(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        repr(torch._C._dispatch_tls_local_include_set()),
        repr(torch._C._dispatch_tls_local_exclude_set()),
        torch.backends.mha.get_fastpath_enabled(),
        sys.gettrace(),
        gc.isenabled(),
        fxx.export._recording._lock._is_owned(),
    )


def contents(model):
    return [
        (type(module), {name: id(value) for name, value in holder.items()})
        for module in model.modules()
        for holder in (vars(module), module._parameters, module._buffers, module._forward_hooks)
    ]


def eager_step(model, x):
    """It uses the calls that export diverts, too."""
    y = model(x)
    gradients = torch.autograd.grad(y.sum(), list(model.parameters()))
    return y.tolist(), y.data.numpy().tolist(), [gradient.tolist() for gradient in gradients]


@contextlib.contextmanager
def nothing_changes(model):
    x = torch.randn(5, 4)
    before = state_of_thread(), contents(model), eager_step(model, x)
    yield
    assert (state_of_thread(), contents(model), eager_step(model, x)) == before
