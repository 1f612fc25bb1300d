"""Compares the gradients of compiled modules with eager's, once the backward pass has a plan.

As a script it takes `samples` (of `op_db` and `module_db`), `programs` (of `tensor_programs.py`) or
`architectures` (of the survey), and then any names or seeds. It prints what differs, and counts.
"""

import collections
import copy
import logging
import re
import sys
import warnings

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

import architectures
import fxx
from compile_helpers import ran_planned_backward
from operator_samples import UNDEFINED_VALUES, name_of, samples_of
from tensor_programs import Program

PLANNED, UNPLANNED, SKIPPED = HARMLESS = "planned", "unplanned", "skipped"
# The last reads beyond a strided input, in eager too.
UNREPEATABLE = (*UNDEFINED_VALUES, "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu")
# They capture, observe and plan. The last has other numbers than all of those.
SCALES = 1, 1, 1, 1, 0.875


def is_float(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.layout == torch.strided


class Scaled(torch.nn.Module):
    """With a product on either side, even a single operator stands in a region with a plan."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, scale, args, kwargs):
        args, kwargs = tree_map(lambda x: x * scale if is_float(x) else x, (args, kwargs))
        return [y * 2 + 1 for y in tree_leaves(self.inner(*args, **kwargs)) if is_float(y)]


def step(module, make_inputs, scale):
    """The results, the gradients of inputs and parameters, and the buffers."""
    torch.manual_seed(0)
    np.random.seed(0)
    inputs = tree_map(lambda x: x.detach().requires_grad_() if is_float(x) else x, make_inputs())
    module.zero_grad()
    results = [y for y in module(torch.tensor(float(scale)), *inputs) if y.requires_grad]
    torch.autograd.backward(results, [torch.randn(y.shape).to(y.dtype) for y in results])
    leaves = [*filter(is_float, tree_leaves(inputs)), *module.parameters()]
    return [*results, *(leaf.grad for leaf in leaves), *map(torch.clone, module.buffers())]


def errors_of(actual, expected):
    """A gradient that should cancel is only noise, so the largest one counts for a little too."""
    sizes = [0 if y is None else y.detach().double().nan_to_num(0, 0, 0).norm() for y in expected]
    for number, (ours, theirs, size) in enumerate(zip(actual, expected, sizes, strict=True)):
        assert (ours is None) == (theirs is None), f"value {number} is None on one side"
        if theirs is None or not theirs.is_floating_point() or theirs.is_sparse:
            assert theirs is None or torch.equal(ours.to_dense(), theirs.to_dense())
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"value {number} differs"
        assert torch.equal(ours.isfinite(), theirs.isfinite()), f"value {number} is not finite"
        error = (ours.double() - theirs.double()).detach().nan_to_num(0, 0, 0).norm()
        yield float(error / (size + max(sizes) / 100 + 0.01))


def compare(module, make_inputs, tolerance=1e-4, may_amplify=False):
    """`make_inputs` gives the positional and the named arguments. A difference raises.

    A model that `may_amplify` rounding may be off by thrice what the inputs' last bits do to eager.
    """
    original = Scaled(copy.deepcopy(module))
    eager, compiled = copy.deepcopy(original), fxx.compile(Scaled(module))
    try:
        expected = [step(eager, make_inputs, scale) for scale in SCALES]
    except Exception:
        return SKIPPED
    for bits in (-2, -1, 1, 2) if may_amplify else ():
        nearby = step(copy.deepcopy(original), make_inputs, 1 + bits * 2**-23)
        tolerance = max(tolerance, 3 * max(errors_of(nearby, expected[0])))
    for scale, values in zip(SCALES, expected, strict=True):
        error = max(errors_of(step(compiled, make_inputs, scale), values), default=0)
        assert error <= tolerance, f"it is off by {error:.3g}, and may be by {tolerance:.3g}"
    return PLANNED if ran_planned_backward(compiled) else UNPLANNED


def compare_samples(entry, limit=4):
    is_differentiable = entry in module_db or entry.supports_autograd
    if is_differentiable and not entry.name.startswith(UNREPEATABLE):
        for sample in samples_of(entry, limit, [torch.float32]):
            yield compare(sample, lambda sample=sample: ((sample.tensors(),), {}))


def compare_program(seed):
    program = Program(int(seed))
    is_narrow = re.search("float16|half", f"{program.source} {program.example}")
    yield compare(
        program.model(), lambda: (program.example.make()[1], {}), 2e-2 if is_narrow else 1e-4
    )


def compare_architecture(name):
    case = architectures.build(name)
    yield compare(
        case.module.train().requires_grad_(), lambda: case.inputs(2, 16), 1e-3, may_amplify=True
    )


SOURCES = {
    "samples": (compare_samples, {name_of(entry): entry for entry in (*op_db, *module_db)}),
    "programs": (compare_program, {str(seed): seed for seed in range(1500)}),
    "architectures": (compare_architecture, {name: name for name in architectures.BUILDERS}),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    outcomes_of, cases = SOURCES[sys.argv[1]]
    counts = collections.Counter()
    for name in sys.argv[2:] or cases:
        try:
            counts.update(outcomes_of(cases[name]))
        except Exception as error:
            counts["WRONG"] += 1
            print(f"{name}: {error!r:.200}", flush=True)
    print(dict(counts))
    sys.exit("WRONG" in counts)
