"""Passes over whole exported programs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fxx.export.exported_program import ExportedProgram

__all__ = ["move_to_device_pass"]


def move_to_device_pass(
    ep: ExportedProgram, location: torch.device | str | Mapping[str, str]
) -> ExportedProgram:
    """Move the program's tensors, and make its graph compute there. It returns `ep` itself.

    `location` is one device for all, or a dict from the names of old devices to new ones.
    """

    def destination(device: torch.device) -> torch.device:
        wanted = location.get(str(device), device) if isinstance(location, Mapping) else location
        return torch.empty(0, device=wanted).device  # That has an index, as its inputs will.

    copies: dict[int, Tensor] = {}  # Tied weights stay one tensor.

    def move(tensor: Tensor) -> Tensor:
        device = destination(tensor.device)
        if device != tensor.device and id(tensor) not in copies:
            data = tensor.detach().to(device).requires_grad_(tensor.requires_grad)
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[id(tensor)] = nn.Parameter(data, data.requires_grad) if is_parameter else data
        return copies.get(id(tensor), tensor)

    current = ep._as_edited()
    tensors: Any = current.state_dict, current.constants, ep.example_inputs
    moved = ExportedProgram(
        current._program.on_devices(lambda name: str(destination(torch.device(name)))),
        *pytree.tree_map_only(Tensor, move, tensors),
    )
    ep.__dict__ = vars(moved)
    return ep
