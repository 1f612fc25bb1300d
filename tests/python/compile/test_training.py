"""Whole training steps, on one process and on two."""

import copy
import functools
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fxx
import zoo
from compile_helpers import (
    cached_calls,
    check_story,
    leave_process_group,
    operators_in_graphs,
    ran_planned_backward,
)

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, weight_decay=1e-4),
    "adamw": functools.partial(torch.optim.AdamW, lr=1e-3),
    "adam_foreach": functools.partial(torch.optim.Adam, lr=1e-3, foreach=True),
    "adam_fused": functools.partial(torch.optim.Adam, lr=1e-3, fused=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=1e-3),
    "adagrad": torch.optim.Adagrad,
    "nadam": torch.optim.NAdam,
    "radam": torch.optim.RAdam,
}


def make_step(model, optimizer, autocast=False):
    def step(args, kwargs):
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=autocast):
            result = model(*args, **kwargs)
            loss = getattr(result, "logits", result).float().square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def train(model, optimizer, inputs, wrap, autocast=False):
    model = copy.deepcopy(model).train()
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    step = wrap(make_step(model, optimizer, autocast))
    torch.manual_seed(1)
    losses = []
    for number in range(20):
        losses.append(step(*inputs(number)))
        schedule.step()
    return step, losses, model.state_dict()


def check_training(model, optimizer, inputs, autocast=False):
    _, *expected = train(model, optimizer, inputs, lambda step: step, autocast)
    step, *actual = train(model, optimizer, inputs, fxx.compile(backend="exact"), autocast)
    assert_close(actual, expected, rtol=0, atol=0)
    assert len(set(actual[0])) > 10
    return step


@pytest.mark.parametrize(
    ("name", "optimizer", "autocast"),
    [("resnet18", "sgd", False), ("gpt2", "adamw", False), ("gpt2", "sgd", True)],
)
def test_twenty_steps_equal_eagers(name, optimizer, autocast):
    case = zoo.MODELS[name]()
    step = check_training(case.module, optimizer, lambda n: case.inputs(2, 8 + n % 3), autocast)
    assert cached_calls(step) >= 17
    report = fxx.explain(step)(*case.inputs(2, 8))
    assert not report.reasons


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))


def small_inputs(number):
    return (zoo.floats(3 + number % 2, 4, seed=number),), {}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer(optimizer):
    step = check_training(small_model(), optimizer, small_inputs)
    assert cached_calls(step) >= 15


def test_autocast_forgets_its_casts_of_weights_after_a_break():
    def story(wrap):
        layer = nn.Linear(3, 3)

        @wrap
        def fn(x):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                y = layer(x)
                return y if y.sum() > -99 else x

        results = []
        for _ in range(4):
            results.append(fn(torch.ones(3)))
            with torch.no_grad():
                layer.weight.add_(1)
        return results

    check_story(story, captured=False)


def test_optimizer_step_alone_is_one_graph():
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    share, compiled = operators_in_graphs(optimizer.step, (), fullgraph=True)
    assert share == 1
    assert cached_calls(compiled) >= 2


def train_as_one_of_two(rank, folder, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    arrangements = {
        "eager": DistributedDataParallel,
        "inside": lambda model: DistributedDataParallel(fxx.compile(model, backend=backend)),
        "around": lambda model: fxx.compile(DistributedDataParallel(model), backend=backend),
    }
    results = {}
    for name, arrange in arrangements.items():
        model = small_model()
        net = arrange(model)
        step = make_step(net, torch.optim.SGD(net.parameters(), lr=0.1))
        torch.manual_seed(rank)
        losses = [step(*small_inputs((2 * number) + rank)) for number in range(12)]
        compiled = {"eager": None, "inside": getattr(net, "module", None), "around": net}[name]
        hits = cached_calls(compiled) if compiled is not None else None
        assert compiled is None or ran_planned_backward(compiled) == (backend is None)
        results[name] = losses, dict(model.named_parameters()), hits
    torch.save(results, f"{folder}/{rank}.pt")
    leave_process_group()


@pytest.mark.parametrize("backend", [None, "exact"])
def test_inside_and_around_distributed_data_parallel(tmp_path, backend):
    spawn = multiprocessing.get_context("spawn")
    workers = [
        spawn.Process(target=train_as_one_of_two, args=(r, tmp_path, backend)) for r in range(2)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(timeout=120)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    bounds = {"rtol": 0, "atol": 0} if backend else {"rtol": 1e-4, "atol": 1e-5}
    assert first["eager"][0] != second["eager"][0]
    for name in ("inside", "around"):
        assert_close(first[name][1], second[name][1], rtol=0, atol=0)
        for results in (first, second):
            assert_close(results[name][:2], results["eager"][:2], **bounds)
            assert results[name][2] >= 3
