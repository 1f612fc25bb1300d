"""Partitions a ResNet for a made-up backend, which computes in float64 and knows no pooling.

python examples/partition.py
"""

import copy

import torch
import torchvision
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import fxx
from fxx.passes.infra.partitioner import CapabilityBasedPartitioner
from fxx.passes.operator_support import OperatorSupport

OPERATORS = "conv2d.default _native_batch_norm_legit_no_training.default relu.default add.Tensor"
SUPPORTED = OperatorSupport({f"torch.ops.aten.{name}": None for name in OPERATORS.split()})


class OnBackend(nn.Module):
    """A real backend would compile the partition's graph here."""

    def __init__(self, part: fxx.GraphModule) -> None:
        super().__init__()
        self.part = copy.deepcopy(part).double()  # It shares its weights with the model.

    def forward(self, *inputs: Tensor) -> object:
        results = self.part(*tree_map_only(Tensor, Tensor.double, inputs))
        return tree_map_only(Tensor, Tensor.float, results)


def offload(model: nn.Module, example: Tensor) -> fxx.GraphModule:
    program = fxx.export.export(model, (example,)).run_decompositions({})
    module = CapabilityBasedPartitioner(program.module(), SUPPORTED).partition_and_fuse()
    for name, child in module.named_children():
        if name.startswith("fused_"):
            module.set_submodule(name, OnBackend(child))
    return module


if __name__ == "__main__":
    resnet = torchvision.models.resnet18().eval()
    offloaded = offload(resnet, torch.randn(1, 3, 64, 64))
    image = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(offloaded(image), resnet(image))
    for node in offloaded.graph.nodes:
        if node.op.startswith("call"):
            print(node.op, node.target)
