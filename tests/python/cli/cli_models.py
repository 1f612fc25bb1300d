"""Targets for the tests of the command."""

import torch
from torch import nn
from torch._higher_order_ops import map as map_rows

import fxx

ODD_NAMES = [
    '"]; evil [label="x',
    "</script><img src=x onerror=alert(1)>",
    "back\\N&lt;slash\\",
    "été 模型 $title",
    "red\x1b[31m",
]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 2)

    def forward(self, x, scale=1):
        for block in self.blocks:
            x = block(x)
        return self.head(x) * scale


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        x = torch.cond(x.sum() > 0, lambda x: self.layer(x), lambda x: x.cos(), (x,))
        start = (torch.tensor(0), x)
        _, x = torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.tanh()), start)
        return map_rows(lambda row: row.sin(), x)


class Branching(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x.sin()
        return x.cos()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x.mul_(2) + self.calls


class Drifting(nn.Module):
    """It computes something else in an export."""

    def forward(self, x):
        return x * (2 if torch.compiler.is_exporting() else 3)


def net():
    return Net(), (torch.randn(3, 8),)


def with_kwargs():
    return Net(), [torch.randn(3, 8)], {"scale": 2}


def with_tensor():
    return Net(), torch.randn(3, 8)


def with_dict():
    return Net(), {"x": torch.randn(3, 8)}


def dynamic():
    return Net(), (torch.randn(3, 8),), {}, {"x": {0: fxx.export.Dim("batch", max=64)}}


def program():
    return fxx.export.export(*net())


def torch_program():
    return torch.export.export(*net())


def function():
    return lambda x: x @ x.T, torch.randn(3, 8)


def flow():
    return Flow(), torch.ones(3, 4)


def branching():
    return Branching(), torch.ones(3)


def counting():
    return Counting(), torch.ones(3)


def drifting():
    return Drifting(), torch.ones(3)


def on_meta():
    with torch.device("meta"):
        return net()


def odd_names():
    layers = nn.Sequential()
    for name in ODD_NAMES:
        layers.add_module(name, type(name, (Block,), {})())
    return type("</title><b>Odd", (nn.Sequential,), {})(layers), torch.randn(3, 8)


def no_inputs():
    return Net()


def wrong_inputs():
    return Net(), torch.randn(3, 5)


def number():
    return 3


def needs_argument(size):
    return Net(), torch.randn(size, 8)


def raising():
    raise ValueError("no weights here")


def exiting():
    raise SystemExit(0)


def interrupted():
    raise KeyboardInterrupt
