"""Prints the seconds and the peak bytes that capturing a chain of so many operators takes."""

import sys
import time

import torch
from torch import Tensor, nn

import fxx
from measure import peak_resident_bytes


class Chain(nn.Module):
    def __init__(self, operators: int) -> None:
        super().__init__()
        self.operators = operators
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(self.operators // 4):
            x = (x * self.gain + 1).tanh().view(-1)
        return x


if __name__ == "__main__":
    example = (torch.ones(4),)
    fxx.export.export(Chain(100), example).module()
    model = Chain(int(sys.argv[1]))
    before, start = peak_resident_bytes(), time.process_time()
    module = fxx.export.export(model, example).module()
    seconds, size = time.process_time() - start, peak_resident_bytes() - before
    with torch.no_grad():
        assert torch.equal(module(-example[0]), model(-example[0]))
    print(seconds, size)
