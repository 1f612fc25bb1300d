"""The entries of an exported node's `meta` that say where it came from."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor, nn

from fxx.traceback import NodeSource

Step = tuple[str, str, str]
"""The name and the target of a node, and the pass that has replaced it."""


def describe_source(meta: dict[str, Any], name: str, operator: str, steps: list[Step]) -> None:
    """Add `from_node`, `torch_fn` and `source_fn_stack`. The steps begin with the oldest."""
    if steps:
        sources: list[dict[str, Any]] = []
        for node, target, pass_name in steps:
            info = {"name": node, "target": target, "graph_id": 0, "pass_name": pass_name}
            sources = [info | {"action": "create", "from_node": sources}]
        meta["from_node"] = [NodeSource._from_dict(sources[0])]
        name, operator, _ = steps[0]
    space, _, rest = operator.partition(".")
    bare = rest.partition(".")[0]
    found = (getattr(owner, bare, None) for owner in (nn.functional, torch, Tensor))
    function = next(filter(callable, found), None) if space == "aten" else None
    if function is None:
        return
    meta["torch_fn"] = name, f"{type(function).__name__}.{bare}"
    path, layer = _innermost_layer(meta.get("nn_module_stack", {}))
    meta["source_fn_stack"] = [(path, layer) if layer else (name, function)]


def _innermost_layer(stack: dict[str, tuple[str, Any]]) -> tuple[str, type | None]:
    """The call of one of PyTorch's own layers that the node is a part of."""
    key, (_, kind) = next(reversed(stack.items()), ("", ("", "")))
    is_pytorchs = isinstance(kind, str) and kind.startswith("torch.nn.modules.")
    return key, getattr(nn, kind.rpartition(".")[2], None) if is_pytorchs else None


def dump_annotations(custom: object) -> str:
    try:
        return json.dumps(custom)
    except (TypeError, ValueError) as error:
        message = f"meta['custom'] is {custom!r}, and a file can hold only what JSON can: {error}"
        raise ValueError(message) from None
