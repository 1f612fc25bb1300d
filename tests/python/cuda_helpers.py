"""What the tests on a GPU share."""

import torch
from torch.utils._pytree import tree_map_only


def on_gpu(tree):
    return tree_map_only(torch.Tensor, torch.Tensor.cuda, tree)


def randn(*sizes, **options):
    return torch.randn(*sizes, device="cuda", **options)
