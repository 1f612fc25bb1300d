"""FSDP2 with two processes on loopback, compiled before and after sharding."""

import copy
import os
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import fxx
from compile_helpers import cached_calls


def block():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def work(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    start, batches = nn.Sequential(block(), block()), torch.randn(4, 2, 3, 4)
    expected = copy.deepcopy(start)
    train(expected, batches)
    for wrap in (
        lambda module: fully_shard(fxx.compile(module, fullgraph=True), mesh=mesh),
        lambda module: fxx.compile(fully_shard(module, mesh=mesh), fullgraph=True),
    ):
        model = fully_shard(nn.Sequential(*map(wrap, copy.deepcopy(start))), mesh=mesh)
        train(model, batches[:, rank])
        assert_close([p.full_tensor() for p in model.parameters()], [*expected.parameters()])
        assert [cached_calls(layer) for layer in model] == [3, 3]
    distributed.destroy_process_group()


def test_fully_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [os.path.dirname(__file__), *sys.path])
    torch.multiprocessing.spawn(work, (tmp_path / "store",), nprocs=2)
