"""Compares export with eager on the sample calls that ship with torch, in `op_db` and `module_db`.

Run as a script, it checks every entry that `torch.export` handles, or those named, statically and
dynamically. It prints what differs, and the share of entries in which nothing does.
"""

import collections
import contextlib
import copy
import io
import itertools
import logging
import re
import sys
import warnings

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import fxx

# Their results are uninitialized memory.
UNDEFINED_VALUES = ("empty", "new_empty", "resize")
DTYPES = (torch.float32, torch.int64, torch.bool, torch.bfloat16, torch.complex64)
# Outcomes of a comparison. Any other names a problem: "refused", "shape" or "strides".
EQUAL, RESIZED, REJECTED, SKIPPED = HARMLESS = "equal", "equal when resized", "rejected", "skipped"


def layout(tensor):
    """Strides along dimensions of one element, or of an empty tensor, mean nothing."""
    sizes = [int(n) for n in tensor.shape]
    return [int(s) for s, n in zip(tensor.stride(), sizes, strict=True) if n > 1 and all(sizes)]


def rearranged(tensor):
    """The same values with the dimensions in another order in memory."""
    if tensor.layout != torch.strided or tensor.dim() < 2:
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def resized(tensor, old, new):
    """Each dimension of size `old` gets the size `new`, by dropping or repeating slices."""
    for d in range(tensor.dim()):
        if tensor.shape[d] == old:
            tensor = tensor.index_select(d, torch.arange(new) % old)
    return tensor


class Sample(torch.nn.Module):
    """A call whose tensors are the inputs."""

    def __init__(self, callee, arguments):
        super().__init__()
        self.callee = callee
        leaves, spec = tree_flatten(arguments)
        self.tensors = lambda: tuple(t.detach().clone() for t in leaves if torch.is_tensor(t))
        self.arguments = lambda given: spec.unflatten(
            [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        )

    def forward(self, inputs):
        args, kwargs = self.arguments(iter(inputs))
        return self.callee(*args, **kwargs)

    def export(self, tool, dynamic):
        inputs = self.tensors()
        shapes = (tuple([tool.Dim.AUTO] * t.dim() for t in inputs),) if dynamic else None
        return tool.export(copy.deepcopy(self), (inputs,), dynamic_shapes=shapes)


def run(module, inputs):
    torch.manual_seed(0)
    return copy.deepcopy(module)(tuple(tensor.clone() for tensor in inputs))


def metadata_differs(program, expected):
    results = program.graph.output_node().args[0][len(program._program.updates()) :]
    for node, real in zip(results, tree_leaves(expected), strict=True):
        if isinstance(real, torch.Tensor):
            fake = node.meta["val"]
            known = [isinstance(n, int) or n.node.has_hint() for n in (*fake.shape, *fake.stride())]
            sizes = [list(map(int, itertools.compress(t.shape, known))) for t in (fake, real)]
            if (fake.dtype, fake.dim(), sizes[0]) != (real.dtype, real.dim(), sizes[1]):
                return "shape"
            if fake.layout != real.layout:
                return "shape"
            if all(known) and real.layout == torch.strided and layout(fake) != layout(real):
                return "strides"
    return None


def eager_result(sample, inputs, has_values=True):
    """A list of the result, or an empty one if eager rejects the call or does not repeat itself."""
    try:
        expected = run(sample, inputs)
        # Some kernels read beyond their inputs in other layouts, and differ from run to run.
        for _ in range(3 if has_values else 0):
            assert_close(run(sample, inputs), expected, equal_nan=True)
    except Exception:
        return []
    return [expected]


def is_rejection(error):
    """Whether one of the program's own checks turned the call away, and not some operator."""
    checks = r"in node '\w+' \(torch\.ops\.aten\._assert_(scalar|tensor_metadata)"
    return isinstance(error, fxx.export.InputError) or bool(re.search(checks, str(error)))


def compare_resized(module, sample, inputs, check):
    """The outcome at other sizes, where a program may reject what eager takes."""
    try:
        actual = run(module, inputs)
    except Exception as error:
        if not eager_result(sample, inputs, has_values=False):
            return SKIPPED
        if is_rejection(error):
            return REJECTED
        raise
    check(actual, run(sample, inputs))
    return RESIZED


def compare(sample, dynamic, has_values=True):
    """The outcome for the example, and then those for other sizes. A wrong value raises."""

    def check(actual, expected):
        if has_values:
            assert_close(actual, expected, equal_nan=True)

    expected = eager_result(sample, sample.tensors(), has_values)
    if not expected:
        return [SKIPPED]
    try:
        program = sample.export(fxx.export, dynamic)
    except fxx.export.ExportError:
        return ["refused"]
    module = program.module()
    check(run(module, sample.tensors()), *expected)
    found = [metadata_differs(program, *expected) or EQUAL]
    sizes = sorted({n for tensor in sample.tensors() for n in tensor.shape if n}) if dynamic else []
    for old, new in itertools.product(sizes[-2:], (1, 11)):
        inputs = [resized(tensor, old, new) for tensor in sample.tensors()]
        found.append(compare_resized(module, sample, inputs, check))
    return found


def samples_of(entry, limit=None, dtypes=DTYPES):
    if entry in module_db:
        for training in (False, True):
            given = entry.module_inputs_func(entry, "cpu", torch.float32, False, training)
            for case in itertools.islice(given, limit):
                made, call = case.constructor_input, case.forward_input
                module = entry.module_cls(*made.args, **made.kwargs).train(training)
                yield Sample(module, (call.args, call.kwargs))
        return
    for dtype in set(dtypes) & entry.supported_dtypes("cpu"):
        for case in itertools.islice(entry.sample_inputs("cpu", dtype), limit):
            arguments = (case.input, *case.args), case.kwargs
            callee = lambda *args, **kwargs: entry.op(*args, **kwargs)  # noqa: E731
            yield Sample(callee, arguments)
            if dtype == torch.float32:
                yield Sample(callee, tree_map_only(torch.Tensor, rearranged, arguments))


def name_of(entry):
    return entry.name if entry in module_db else entry.full_name


def outcomes(entry, limit=None, dynamic=False, dtypes=DTYPES):
    """Counts the outcomes over dtypes and layouts."""
    has_values = not entry.name.startswith(UNDEFINED_VALUES)
    samples = samples_of(entry, limit, dtypes)
    return collections.Counter(
        outcome for sample in samples for outcome in compare(sample, dynamic, has_values)
    )


def torch_handles(sample, dynamic):
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            run(sample.export(torch.export, dynamic).module(), sample.tensors())
    except Exception:
        return False
    return True


def problems_of(entry, dynamic):
    """None if `torch.export` fails on the first sample. It is asked again wherever fxx fails."""
    samples = list(samples_of(entry, 8, DTYPES[:2]))
    if not samples or not torch_handles(samples[0], dynamic):
        return None
    problems, found = set(), []
    for sample in samples:
        try:
            found += (own := compare(sample, dynamic, not entry.name.startswith(UNDEFINED_VALUES)))
            problem = None if own[0] in HARMLESS else own[0]
        except AssertionError as error:
            problems.add(f"WRONG {error!r:.150}")
            continue
        except Exception as error:
            problem = f"{error!r:.150}"
        if problem and problem not in problems and torch_handles(sample, dynamic):
            problems.add(problem)
    return problems if problems or EQUAL in found else {"no sample was compared"}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    entries = [e for e in (*op_db, *module_db) if name_of(e) in sys.argv[1:] or not sys.argv[1:]]
    for dynamic in (True, False):
        counts = collections.Counter()
        for entry in entries:
            if (problems := problems_of(entry, dynamic)) is not None:
                counts[not problems] += 1
            if problems:
                print(name_of(entry), sorted(problems)[:3], flush=True)
        print(f"{dynamic=}: {counts[True]} of {counts.total()} entries equal eager", flush=True)
