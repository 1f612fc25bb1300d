"""Compares lowered modules with eager on the sample calls of `op_db` and `module_db`.

Run as a script, it checks every entry, or those named, and prints what differs.
"""

import logging
import sys
import warnings

import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves

import fxx
from operator_samples import UNDEFINED_VALUES, name_of, resized, run, samples_of


def assert_near(actual, expected):
    for mine, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        is_coarse = getattr(theirs, "dtype", None) in (torch.bfloat16, torch.float16)
        tolerance = 3e-2 if is_coarse else 2e-4
        exact = not torch.is_tensor(theirs) or not theirs.dtype.is_floating_point
        options = {} if exact else {"rtol": tolerance, "atol": tolerance * 5}
        assert_close(mine, theirs, equal_nan=True, **options)


def compare(sample, dynamic):
    """The first line of the plan. None if the exported program itself does not equal eager."""
    try:
        expected = run(sample, sample.tensors())
        program = sample.export(fxx.export, dynamic)
        assert_near(run(program.module(), sample.tensors()), expected)
    except Exception:
        return None
    lowered = fxx.lower(program)
    torch.manual_seed(0)
    assert_near(lowered(sample.tensors()), expected)
    heading = lowered.plan().partition("\n")[0]
    sizes = {n for tensor in sample.tensors() for n in tensor.shape if n} if dynamic else ()
    # Random numbers fall on the elements in the order of the example's layout.
    is_random = not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    for new in (1, 11) if sizes and not is_random else ():
        inputs = [resized(tensor, max(sizes), new) for tensor in sample.tensors()]
        try:
            expected = run(sample, inputs)
            assert_near(run(program.module(), inputs), expected)
        except Exception:
            continue
        assert_near(run(lowered, inputs), expected)
    return heading


def problems_of(entry, limit, dynamic):
    problems = set()
    for sample in () if entry.name.startswith(UNDEFINED_VALUES) else samples_of(entry, limit):
        try:
            if "for the latest sizes" in (heading := compare(sample, dynamic) or ""):
                problems.add(heading[:200])
        except Exception as error:
            problems.add(f"{error!r:.200}")
    return problems


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    entries = [e for e in (*op_db, *module_db) if name_of(e) in sys.argv[1:] or not sys.argv[1:]]
    for dynamic in (False, True):
        failed = 0
        for entry in entries:
            if problems := problems_of(entry, 3 if dynamic else 6, dynamic):
                failed += 1
                print(name_of(entry), sorted(problems)[:2], flush=True)
        print(f"{dynamic=}: {len(entries) - failed} of {len(entries)} entries agree", flush=True)
