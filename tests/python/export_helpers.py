"""What the tests of dynamic shapes, files and unflatten share."""

import io

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fxx
from helpers import Call


def export_dynamic(model, *args, shapes, **options):
    model = model if isinstance(model, torch.nn.Module) else Call(model)
    return fxx.export.export(model, args, dynamic_shapes=shapes, **options)


def saved(program, save=fxx.export.save):
    stream = io.BytesIO()
    save(program, stream)
    stream.seek(0)
    return stream


def reloaded(program):
    return fxx.export.load(saved(program))


FORMS = {
    "flat": lambda program: program.module(),
    "unflattened": fxx.export.unflatten,
    "loaded": lambda program: reloaded(program).module(),
    "loaded_unflattened": lambda program: fxx.export.unflatten(reloaded(program)),
    "functional": lambda program: program.run_decompositions({}).module(),
    "decomposed": lambda program: program.run_decompositions().module(),
    "read_by_torch": lambda program: torch.export.load(saved(program)).module(),
}


def assert_leaves_close(actual, expected, **tolerances):
    assert_close(tree_leaves(actual), tree_leaves(expected), **tolerances)
