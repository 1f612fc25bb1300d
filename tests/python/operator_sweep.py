"""Exports a call of each ATen operator that the dispatcher can run on the CPU.

The arguments are guessed from the schema, until eager accepts them. Run as a script, it prints how
many operators have eager's shapes, and the others with their reasons.
"""

import collections
import contextlib
import faulthandler
import logging
import multiprocessing
import os
import random
import re
import signal
import sys
import warnings

import torch

import fxx
from operator_samples import Sample, metadata_differs

COMPOSITE = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)
SHAPES = [(2,), (2, 2), (2, 2, 2), (2, 2, 2, 2), (2, 2, 2, 2, 2), ()]
INTEGRAL = re.compile(r"ind(ex|ices)|target|offsets|lengths|pivots|zero_point|repeats|bag_size")
HAS_SHAPES, NO_CALL, DIFFERS = "have eager's shapes", "found no call", "differ"
NOT_PYTORCH, ONLY_PYTORCH = "are refused by both tools", "are refused by fxx alone"


def has_kernel(op, *keys):
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def operators():
    """Those that write to `out` share the shapes of another overload."""
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        space, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if space == "aten":
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if has_kernel(op, "CPU", *COMPOSITE) and not any(
                a.is_out for a in op._schema.arguments
            ):
                yield op


def guess(formal, kind, shape, dtype, rng):
    name = formal.name
    if kind.startswith("Optional["):
        return None if rng.random() < 0.6 else guess(formal, kind[9:-1], shape, dtype, rng)
    if kind.startswith("List["):
        count = formal.N or (1 if "dim" in name else rng.choice([1, 2, max(len(shape), 1)]))
        item = guess(formal, kind[5:-1], shape, dtype, rng)
        return [item.clone() if torch.is_tensor(item) else item for _ in range(count)]
    if kind == "Tensor":
        shape = shape if rng.random() < 0.8 else rng.choice(SHAPES)
        if INTEGRAL.search(name):
            return torch.zeros(shape, dtype=rng.choice([torch.int64, torch.int64, torch.int32]))
        dtype = torch.bool if name in ("mask", "condition") else dtype
        return (torch.rand(shape) / 2 + (0.25 if dtype.is_floating_point else 1)).to(dtype)
    if kind == "int" and str(formal.real_type) != "int" and re.search("dtype|format|layout", name):
        return torch.float32 if "dtype" in name else torch.strided if "layout" in name else 0
    choices = {
        "int": [0, 0, 1] if re.search("dim|pad|axis", name) else [1, 2, 2],
        "float": [0.5, 1.0],
        "number": [1, 0.5],
        "bool": [False, True],
        "str": ["sum", "none", "constant", "L", "fro"],
        "Device": [torch.device("cpu")],
    }
    return rng.choice(choices[kind])


def accepted_call(op):
    rng = random.Random(0)
    torch.manual_seed(0)
    for attempt in range(150):
        shape = rng.choice(SHAPES)
        dtype = (
            torch.float32 if attempt < 90 else rng.choice([torch.int64, torch.cfloat, torch.bool])
        )
        try:
            given = [a for a in op._schema.arguments if not a.has_default_value()]
            values = {a: guess(a, str(a.type), shape, dtype, rng) for a in given}
            args = [value for a, value in values.items() if not a.kwarg_only]
            sample = Sample(op, (args, {a.name: v for a, v in values.items() if a.kwarg_only}))
            return sample, sample(sample.tensors())
        except Exception:
            continue
    return None


def outcome(sample, expected):
    """Its kind, and the reason."""
    try:
        program = fxx.export.export(sample, (sample.tensors(),))
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).splitlines()[0]}"
        try:
            torch.export.export(sample, (sample.tensors(),))
        except Exception:
            return NOT_PYTORCH, reason
        return ONLY_PYTORCH, reason
    return (
        (DIFFERS, "shape") if metadata_differs(program, expected) == "shape" else (HAS_SHAPES, "")
    )


def isolated(op):
    """Made-up arguments can crash a kernel."""

    def work():
        faulthandler.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # `aten._print`
        signal.alarm(20)
        found = accepted_call(op)
        writer.send((NO_CALL, "") if found is None else (DIFFERS, "its export crashed"))
        if found is not None:
            writer.send(outcome(*found))

    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    writer.close()
    child.join()
    latest = NO_CALL, ""
    with contextlib.suppress(EOFError):
        while True:
            latest = reader.recv()
    return latest


def lacks_every_rule(op):
    """Whether neither fxx nor PyTorch has a kernel for shapes, and no trial can stand in."""
    if has_kernel(op, "Meta", "CustomRNGKeyId", *COMPOSITE):
        return False
    gives_tensors = all(str(result.type) == "Tensor" for result in op._schema.returns)
    return torch.Tag.dynamic_output_shape in op.tags or not gives_tensors


def main(names):
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    for tool in (fxx.export, torch.export):  # Each child would otherwise do their imports.
        tool.export(torch.nn.Softplus(), (torch.ones(1),))
    by_kind = collections.defaultdict(list)
    for op in operators():
        if not names or op._opname in names:
            kind, reason = isolated(op)
            if kind == NO_CALL and lacks_every_rule(op):
                reason = "it has no rule"
            by_kind[kind].append((op, reason))
    for kind, found in by_kind.items():
        print(len(found), kind)
        print("".join(f"  {op}: {reason}\n" for op, reason in found if reason), end="")


if __name__ == "__main__":
    main(sys.argv[1:])
