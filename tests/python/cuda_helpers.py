"""What the tests on a GPU share."""

import re

import torch
from torch.utils._pytree import tree_map_only

import fxx
from fxx.compiler import CompiledModule


def on_gpu(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, tree)


def randn(*sizes, **options):
    return torch.randn(*sizes, device="cuda", **options)


def replaying(fn, **options):
    return fxx.compile(fn, mode="reduce-overhead", **options)


def report(compiled):
    function = compiled._fxx_target() if isinstance(compiled, CompiledModule) else compiled
    return "".join(row[-1] for row in function._report()[0])


def replays(compiled):
    """How many CUDA graphs it has launched."""
    return sum(map(int, re.findall(r"Replays: (\d+)", report(compiled))))
