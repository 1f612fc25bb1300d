"""Compares export with eager on the sample calls that ship with torch.

Run as a script, it checks every operator and prints what differs.
"""

import collections
import itertools
import sys
import warnings

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import fxx
from helpers import Call

# Their results are uninitialized memory.
UNDEFINED_VALUES = ("empty", "new_empty", "resize")


def layout(tensor):
    """Strides along dimensions of one element, or of an empty tensor, mean nothing."""
    strides = [s for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
    return strides if tensor.numel() else []


def rearranged(tensor):
    """The same values with the dimensions in another order in memory."""
    if tensor.layout != torch.strided or tensor.dim() < 2:
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def compare(op, arguments):
    """What is wrong with the export of one call: "refused", "shape", "strides" or None."""
    leaves, spec = torch.utils._pytree.tree_flatten(arguments)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def fn(*inputs):
        remaining = iter(inputs)
        args, kwargs = tree_map_only(
            torch.Tensor, lambda _: next(remaining), spec.unflatten(leaves)
        )
        return op.op(*args, **kwargs)

    def run(callable):
        torch.manual_seed(0)
        return callable(*(tensor.clone() for tensor in tensors))

    try:
        expected = run(fn)
    except Exception:
        return None
    try:
        program = fxx.export.export(Call(fn), tuple(tensor.clone() for tensor in tensors))
    except fxx.export.ExportError:
        return "refused"
    actual = run(program.module())
    if not op.name.startswith(UNDEFINED_VALUES):
        assert_close(actual, expected, equal_nan=True)
    for node, real in zip(program.graph.output_node().args[0], tree_leaves(expected), strict=True):
        if isinstance(real, torch.Tensor):
            fake = node.meta["val"]
            known = [isinstance(n, int) for n in fake.shape]
            sizes = [list(itertools.compress(t.shape, known)) for t in (fake, real)]
            if (fake.dtype, fake.dim(), sizes[0]) != (real.dtype, real.dim(), sizes[1]):
                return "shape"
            if all(known) and layout(fake) != layout(real):
                return "strides"
    return None


def outcomes(op, limit=None):
    """Counts the outcomes over dtypes and layouts."""
    counts = collections.Counter()
    for dtype in (torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.complex64):
        if dtype not in op.supported_dtypes("cpu"):
            continue
        for sample in itertools.islice(op.sample_inputs("cpu", dtype), limit):
            arguments = (sample.input, *sample.args), sample.kwargs
            counts[compare(op, arguments)] += 1
            if dtype == torch.float32:
                counts[compare(op, tree_map_only(torch.Tensor, rearranged, arguments))] += 1
    return counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    total = collections.Counter()
    for op in op_db:
        if len(sys.argv) > 1 and op.full_name not in sys.argv[1:]:
            continue
        try:
            counts = outcomes(op, 25)
            total += counts
            if set(counts) - {None}:
                print(op.full_name, dict(counts), flush=True)
        except Exception as error:
            print(op.full_name, "FAILED", repr(error)[:200], flush=True)
    print(dict(total))
