"""Prints the seconds of `import torch`, those of `import fxx` and a first export, and how many of
sympy and torch._dynamo were imported."""

import sys
import time

start = time.perf_counter()
import torch  # noqa: E402

torch_seconds = time.perf_counter() - start
nn = torch.nn
stage = (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 10))
model, x = nn.Sequential(*stage * 3, *head).eval(), torch.randn(2, 8, 32, 32)

start = time.perf_counter()
import fxx  # noqa: E402

module = fxx.export.export(model, (x,)).module()
fxx_seconds = time.perf_counter() - start

assert torch.equal(module(-x), model(-x))
print(torch_seconds, fxx_seconds, len({"sympy", "torch._dynamo"} & set(sys.modules)))
