"""FSDP2 and tensor parallelism in two processes, compiled before and after sharding."""

import copy
import os
import sys

import torch
from torch import distributed, nn
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import fxx
from compile_helpers import cached_calls, leave_process_group, outcome, ran_planned_backward


def block():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    return init_device_mesh("cpu", (2,))


def work(rank, store):
    mesh = join(rank, store)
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
        assert all(map(ran_planned_backward, model))
    leave_process_group()


def test_fully_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [os.path.dirname(__file__), *sys.path])
    torch.multiprocessing.spawn(work, (tmp_path / "store",), nprocs=2)


def split_layers(module, mesh, **options):
    styles = {"0": ColwiseParallel(**options), "2": RowwiseParallel()}
    return parallelize_module(module, mesh, styles, src_data_rank=None)


def work_in_parallel(rank, store):
    mesh = join(rank, store)
    start, batches = nn.Sequential(block(), block()), torch.randn(4, 3, 4)
    expected = copy.deepcopy(start)
    train(expected, batches)
    for wrap in (
        lambda module: split_layers(fxx.compile(module, fullgraph=True), mesh),
        lambda module: fxx.compile(split_layers(module, mesh), fullgraph=True),
        lambda module: fxx.compile(
            split_layers(module, mesh, use_local_output=False), fullgraph=True
        ),
    ):
        model = nn.Sequential(*map(wrap, copy.deepcopy(start)))
        train(model, batches)
        assert_close([p.full_tensor() for p in model.parameters()], [*expected.parameters()])
        # The first call of all fills PyTorch's own caches, so the second is captured again.
        trained = [cached_calls(layer) for layer in model]
        assert min(trained) >= 2
        with torch.no_grad():
            for batch in batches:
                assert_close(model(batch) + 0, expected(batch))
        assert [cached_calls(layer) for layer in model] == [n + 3 for n in trained]

    # Only one process finds an index out of range. It must not send its sum a second time.
    @fxx.compile(fullgraph=True)
    def pick(x, index):
        return (all_reduce(x, "sum", mesh) + 0)[index]

    for step, index in enumerate([0, 1, 5 * rank, 1]):
        result = outcome(pick, torch.full((2,), float(step)), torch.tensor([index]))
        assert result[0] == ("IndexError" if index == 5 else 2 * step), result
    assert cached_calls(pick) >= 2
    leave_process_group()


def test_tensor_parallelism(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [os.path.dirname(__file__), *sys.path])
    torch.multiprocessing.spawn(work_in_parallel, (tmp_path / "store",), nprocs=2)
