"""Runs the programs of `tensor_programs.py` in every form, and compares each with eager.

`compare_tensor_programs.py FIRST COUNT` runs a range of seeds. It prints each program that differs,
and how often each form agreed or refused.
"""

import collections
import copy
import functools
import re
import sys
import traceback
import warnings

import torch

import fxx
from compile_helpers import cached_calls, ran_kernels
from export_helpers import reloaded
from fxx.compiler import CompileError
from fxx.export import Dim, ExportError, InputError
from tensor_programs import Program

AGREED = "agreed"
# What a form may say in place of a result. Any other error is a fault.
REFUSALS = {
    "no functional form": r"has no functional form\n.*tensor_program\.py:\d",
    "shared state": r"another attribute holds the same tensor",
}
REJECTIONS = {
    "strides": r"depends on the layout of its tensors",
    "view": r"view size is not compatible(.|\n)*tensor_program\.py",
    "shared memory": r"shares its memory with",
    "size": r"but its dimension \d|was exported with shape",
    "condition": r"\._assert_(scalar|tensor_metadata).*\n.*tensor_program\.py:\d",
    "offset": r"looked at the storage offset.*\n.*\n.*tensor_program\.py:\d",
}


class Mismatch(AssertionError):
    pass


def kind_of(error, kinds):
    text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    return next((kind for kind, pattern in kinds.items() if re.search(pattern, text)), None)


def check_equal(what, actual, expected, rounds):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.dtype == theirs.dtype and ours.shape == theirs.shape:
            if torch.equal(ours, theirs):
                continue
            scale = theirs.double().nan_to_num(0, 0, 0).abs().max().item() + 1
            tolerance = 1e-4 * scale if rounds else 0
            if torch.allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True):
                continue
        raise Mismatch(f"{what} {index} is\n{ours!r}\nand in eager\n{theirs!r}")


def layouts_of(tensors):
    """Strides and offsets, and for each the first tensor that it is or shares its memory with."""
    memory = [tensor.untyped_storage()._cdata for tensor in tensors]
    objects = [*map(id, tensors)]
    return [
        (t.stride(), t.storage_offset(), memory.index(own), objects.index(id(t)))
        for t, own in zip(tensors, memory, strict=True)
    ]


def state_of(module, names):
    return [functools.reduce(getattr, name.split("."), module) for name in names]


def run_calls(program, module, calls, *, holder, rounds=False, keeps_layouts=False):
    """The outcome of each call. `holder` has the state, unless only later calls can show it."""
    twin = program.model()
    names = [name for name, _ in twin.named_buffers()]
    for number, call in enumerate(calls):
        (our_memory, ours), (their_memory, theirs) = call.make(), call.make()
        torch.default_generator.manual_seed(number)
        try:
            actual, failure = module(*ours), None
        except Exception as error:
            failure = error
        kind = failure and kind_of(failure, REJECTIONS)
        if kind and isinstance(failure, InputError) and number > 0:
            check_equal("rejected input", our_memory, their_memory, False)
            yield kind
            continue
        torch.default_generator.manual_seed(number)
        try:
            expected = twin(*theirs)
        except RuntimeError:
            assert number > 0
            return  # The state that an earlier call left does not suit it.
        try:
            if failure and (not kind or number == 0):
                raise failure
            if failure:
                yield kind
                if "self." in program.source:
                    return  # It may have changed some of the state.
                continue
            check_equal("result", actual, expected, rounds)
            check_equal("the memory of input", our_memory, their_memory, rounds)
            if keeps_layouts:
                assert layouts_of([*ours, *actual]) == layouts_of([*theirs, *expected])
            if holder is not None:
                check_equal("buffer", state_of(holder, names), state_of(twin, names), rounds)
        except Exception as error:
            error.add_note(f"call {number}: {call}")
            raise
        yield AGREED


def run_compiled(program, backend, fullgraph=True):
    model = program.model()
    dynamic = program.seed % 3 == 0 or None
    compiled = fxx.compile(model, backend=backend, fullgraph=fullgraph, dynamic=dynamic)
    # The first call of each kind runs eagerly, and the second is observed for a plan.
    calls = [call for call in program.calls for _ in range(2 if backend else 3)][bool(backend) :]
    rounds = backend is None and not program.is_exact
    try:
        outcomes = list(
            run_calls(program, compiled, calls, holder=model, rounds=rounds, keeps_layouts=True)
        )
    except CompileError:
        if not fullgraph:
            raise
        return ["graph break", *run_compiled(program, backend, fullgraph=False)]
    assert set(outcomes) == {AGREED}, outcomes
    assert cached_calls(compiled) > 0 or len(outcomes) < 3, "no graph was used"
    return [*outcomes, "planned" if ran_kernels(compiled) else "unplanned"]


def export(program, dynamic):
    shapes = program.dynamic_shapes(Dim.AUTO) if dynamic else None
    model = program.model()
    exported = fxx.export.export(model, program.example.make()[1], dynamic_shapes=shapes)
    model.forward = None  # From here on, only a graph can give results.
    return exported


def calls_for(program, dynamic):
    sizes = [[view[1] for view in call.views] for call in program.calls]
    return [c for c, own in zip(program.calls, sizes, strict=True) if dynamic or own == sizes[0]]


def run_exported(make, program, dynamic, rounds=False):
    module = make(export(program, dynamic))
    calls = calls_for(program, dynamic)
    return list(run_calls(program, module, calls, holder=module, rounds=rounds))


def run_decomposed(program, dynamic):
    # PyTorch's decompositions draw other random numbers.
    table = None if program.seed % 4 < 2 and "0.5, True" not in program.source else {}
    through = reloaded if program.seed % 3 == 0 else lambda exported: exported

    def make(exported):
        return through(exported.run_decompositions(table)).module()

    return run_exported(make, program, dynamic, rounds=not program.is_exact)


def run_lowered(program, dynamic):
    lowered = fxx.lower(export(program, dynamic))
    lowered = copy.deepcopy(lowered) if program.seed % 5 == 0 else lowered
    calls = calls_for(program, dynamic)
    outcomes = run_calls(program, lowered, calls, holder=None, rounds=not program.is_exact)
    first = next(outcomes)
    return [first, "unplanned" if lowered.plan().startswith("no plan") else "planned", *outcomes]


def forms_of(program):
    """Static and dynamic sizes take turns where both would cost too much."""
    dynamic = program.seed % 2 == 1
    flat = fxx.export.ExportedProgram.module
    return {
        "compile": lambda: run_compiled(program, None),
        "exact compile": lambda: run_compiled(program, "exact"),
        "export": lambda: run_exported(flat, program, False),
        "dynamic export": lambda: run_exported(flat, program, True),
        "decompositions": lambda: run_decomposed(program, dynamic),
        "file": lambda: run_exported(lambda p: reloaded(p).module(), program, not dynamic),
        "unflatten": lambda: run_exported(fxx.export.unflatten, program, dynamic),
        "lower": lambda: run_lowered(program, False),
        "dynamic lower": lambda: run_lowered(program, True),
    }


def compare(seed, counts):
    """Adds the outcomes to `counts`, by form, and gives a report of each fault."""
    program, faults = Program(seed), []
    for form, run in forms_of(program).items():
        try:
            counts[form].update(run())
        except Exception as error:
            if isinstance(error, ExportError) and (kind := kind_of(error, REFUSALS)):
                counts[form][kind] += 1
                continue
            reason = "".join(traceback.format_exception_only(error))
            faults.append(
                f"seed {seed}, {form}: {reason}example: {program.example}\n{program.source}"
            )
    return faults


def compare_range(first, count, report):
    counts = collections.defaultdict(collections.Counter)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for seed in range(first, first + count):
            for fault in compare(seed, counts):
                report(fault)
    return counts


if __name__ == "__main__":
    torch.set_num_threads(1)
    found = []
    totals = compare_range(
        *map(int, sys.argv[1:]), lambda f: (found.append(f), print(f, flush=True))
    )
    for name, outcomes in totals.items():
        print(f"{name}: {dict(outcomes.most_common())}")
    print(len(found), "faults")
    sys.exit(bool(found))
