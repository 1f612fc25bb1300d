"""Pickles a module in the present format. Run it once for each new format, and keep every file."""

import pickle
from pathlib import Path

import torch
from torch import nn

import fxx


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU()
        self.gain = nn.Parameter(torch.arange(3.0))

    def forward(self, x, mask=None):
        with torch.no_grad():
            y = self.act(x[:3]) * 4
        y += torch.ops.aten.abs.default(x)
        return y if mask is None or self.training else torch.mul(y, other=mask * self.gain)


if __name__ == "__main__":
    # Messages name the source, and the file should not name this machine.
    Net.forward.__code__ = Net.forward.__code__.replace(co_filename="model.py")
    file = Path(__file__).with_name(f"format_{fxx._pickling.FORMAT}.pickle")
    file.write_bytes(pickle.dumps(fxx.symbolic_trace(Net().eval())))
