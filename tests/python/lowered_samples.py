"""Compares lowered modules with eager on the sample calls of `op_db` and `module_db`.

Run as a script, it checks every entry, or those named, and prints what differs.
"""

import collections
import logging
import sys
import warnings

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

import fxx
from operator_samples import (
    EQUAL,
    HARMLESS,
    SKIPPED,
    UNDEFINED_VALUES,
    compare_resized,
    eager_result,
    name_of,
    resized,
    samples_of,
)


def assert_near(actual, expected):
    for mine, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        is_coarse = getattr(theirs, "dtype", None) in (torch.bfloat16, torch.float16)
        tolerance = 3e-2 if is_coarse else 2e-4
        exact = not torch.is_tensor(theirs) or not theirs.dtype.is_floating_point
        options = {} if exact else {"rtol": tolerance, "atol": tolerance * 5}
        assert_close(mine, theirs, equal_nan=True, **options)


def compare(sample, dynamic):
    """The outcome for the example, and then those for other sizes. A wrong value raises."""
    expected = eager_result(sample, sample.tensors())
    if not expected:
        return [SKIPPED]
    try:
        program = sample.export(fxx.export, dynamic)
    except fxx.export.ExportError:
        return ["refused"]
    lowered = fxx.lower(program)
    torch.manual_seed(0)
    assert_near(lowered(sample.tensors()), *expected)
    heading = lowered.plan().partition("\n")[0]
    found = [heading[:200] if "for the latest sizes" in heading else EQUAL]
    sizes = {n for tensor in sample.tensors() for n in tensor.shape if n} if dynamic else ()
    for new in (1, 11) if sizes else ():
        inputs = [resized(tensor, max(sizes), new) for tensor in sample.tensors()]
        found.append(compare_resized(fxx.lower(program), sample, inputs, assert_near))
    return found


def outcomes(entry, limit, dynamic):
    found = collections.Counter()
    for sample in samples_of(entry, limit):
        try:
            found.update(compare(sample, dynamic))
        except Exception as error:
            found[f"{error!r:.200}"] += 1
    return found


def has_values(entry):
    """Whether there is anything to compare on the CPU."""
    return not entry.name.startswith(UNDEFINED_VALUES) and any(samples_of(entry, 1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    entries = [e for e in (*op_db, *module_db) if name_of(e) in sys.argv[1:] or not sys.argv[1:]]
    entries = list(filter(has_values, entries))
    for dynamic in (False, True):
        failed = 0
        for entry in entries:
            found = outcomes(entry, 3 if dynamic else 6, dynamic)
            if (problems := set(found) - set(HARMLESS)) or not found[EQUAL]:
                failed += 1
                print(name_of(entry), sorted(problems)[:2], flush=True)
        print(f"{dynamic=}: {len(entries) - failed} of {len(entries)} entries agree", flush=True)
