"""The comments and annotations of `print_readable`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._dtype_abbrs import dtype_abbrs

from fxx.node import Node

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n(.*)')


@dataclass
class Describer:
    include_stride: bool
    include_device: bool
    last_comment: str = ""

    def __call__(self, node: Node) -> tuple[str | None, str | None]:
        value = node.meta.get("val", node.meta.get("tensor_meta"))
        summary = self._summary(value)
        return self._comment(node), summary and f': "{summary}"'

    def _comment(self, node: Node) -> str | None:
        frames = _FRAME.findall(node.stack_trace or "") if node.op != "placeholder" else []
        if not frames:
            return None
        comment = " ".join("# File: {}:{} in {}, code: {}".format(*frames[-1]).split())
        previous, self.last_comment = self.last_comment, comment
        return None if comment == previous else "\n" * bool(previous) + comment + "\n"

    def _summary(self, value: Any) -> str | None:
        if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return f"Sym({value})"
        if not isinstance(getattr(value, "dtype", None), torch.dtype):
            return None
        text = f"{dtype_abbrs[value.dtype]}{list(value.shape)}"
        if isinstance(value, torch.Tensor) and value.layout is torch.strided:
            text += str(list(value.stride())) * self.include_stride
            text += str(value.device) * self.include_device
        return text
