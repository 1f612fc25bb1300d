"""The tools that backends are built on, beside PyTorch's."""

from __future__ import annotations

import importlib
from statistics import median
from types import ModuleType
from typing import Any

import torch
import torch.fx

import fxx
from measure import cpu_seconds, verdict


def residual_blocks(fx: ModuleType, blocks: int) -> Any:
    """A block has five nodes. One block in ten has a call that the backend lacks."""
    graph = fx.Graph()
    x = graph.placeholder("x")
    for block in range(blocks):
        y = graph.call_function(torch.relu, (graph.call_function(torch.mul, (x, 0.5)),))
        y = graph.call_function(torch.tanh if block % 10 else torch.erf, (y,))
        x = graph.call_function(torch.sin, (graph.call_function(torch.add, (x, y)),))
    graph.output(x)
    return fx.GraphModule({}, graph)


def time_to_partition(fx: ModuleType, blocks: int) -> float:
    tool = importlib.import_module(f"{fx.__name__}.passes.infra.partitioner")
    supports = importlib.import_module(f"{fx.__name__}.passes.operator_support")
    support = supports.create_op_support(
        lambda _, node: node.op == "call_function" and node.target is not torch.erf
    )
    module, x = residual_blocks(fx, blocks), torch.randn(4)
    expected = module(x)
    seconds = cpu_seconds(tool.CapabilityBasedPartitioner(module, support).partition_and_fuse)
    torch.testing.assert_close(module(x), expected)
    assert len(list(module.children())) == blocks // 10 + 1
    return seconds


def partition() -> None:
    for fx in (fxx, torch.fx):
        time_to_partition(fx, 20)
    ours = median(time_to_partition(fxx, 1000) for _ in range(5))
    theirs = time_to_partition(torch.fx, 1000)
    print(f"partitioning 5,000 nodes, ms: fxx {ours * 1e3:.1f}, torch.fx {theirs * 1e3:.0f}")
    verdict("ratio", theirs / ours, 20)
