"""Stores each kind of module. Give it the number of a new format, and keep every file."""

import pickle
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fxx


class Net(nn.Module):
    """The stored files hold this model, so its results must never change."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(torch.arange(144.0).sin().view(4, 4, 3, 3))
        self.weight = nn.Parameter(torch.arange(48.0).cos().view(3, 16))

    def forward(self, x):
        y = F.relu(F.conv2d(x, self.filters, padding=1) + x)
        return F.linear(F.max_pool2d(y, 2).flatten(1), self.weight)


if __name__ == "__main__":
    # Graphs name their source, and the files should not name this machine.
    Net.forward.__code__ = Net.forward.__code__.replace(co_filename="model.py")
    folder, number = Path(__file__).parent, int(sys.argv[1])
    model, x = Net().eval(), torch.randn(2, 4, 4, 4)
    quantizer = fxx.quantization.Quantizer(fxx.symbolic_trace(model))
    quantizer.observe((torch.randn(64, 4, 4, 4),))
    int8 = quantizer.quantize()
    (folder / f"lowered_{number}.pickle").write_bytes(pickle.dumps(fxx.lower(model, (x,))))
    compiled = fxx.compile(nn.Sequential(nn.Tanh(), fxx.disable(nn.ReLU())), dynamic=True)
    (folder / f"compiled_{number}.pickle").write_bytes(pickle.dumps(compiled))
    (folder / f"int8_{number}.pickle").write_bytes(pickle.dumps(int8))
    fxx.export.save(fxx.export.export(int8, (x,)), folder / f"int8_{number}.pt2")
