"""PyTorch's global settings, as a traced module checks and changes them. Pickles name this file."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fxx.node import Node, has_side_effect

_ATTENTION_KERNELS = ("flash", "fa3", "fa4", "mem_efficient", "math", "cudnn", "overrideable")
_NAMED_ALIKE = (
    *(f"cudnn_{each}" for each in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    *("mkldnn_enabled", "mkldnn_deterministic", "onednn_allow_tf32", "nnpack_enabled"),
    *("cublas_allow_tf32", "cublas_allow_fp16_accumulation", "float32_matmul_precision"),
    *("deterministic_algorithms", "deterministic_fill_uninitialized_memory"),
    *("sdp_priority_order", "math_sdp_allow_fp16_bf16_reduction"),
)
GETTER_OF = {
    **{f"_set_{name}": f"_get_{name}" for name in _NAMED_ALIKE},
    **{f"_set_sdp_use_{name}": f"_get_{name}_sdp_enabled" for name in _ATTENTION_KERNELS},
    "_set_fp32_precision_setter": "_get_fp32_precision_getter",
    "_set_default_dtype": "get_default_dtype",
    "set_num_threads": "get_num_threads",
    "set_flush_denormal": "flushes_denormals",
}
"""Names in `torch._C`. A setter takes the arguments of its getter, and then the value."""


def read_setting(getter: str, *args: Any) -> Any:
    if getter == "flushes_denormals":  # PyTorch does not tell.
        return sys.float_info.min / 2 == 0
    return getattr(torch._C, getter)(*args)


@has_side_effect
def change_setting(setter: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(torch._C, setter)(*args, **kwargs)


@contextlib.contextmanager
def restored_on_failure(changes: Iterable[Node]) -> Iterator[None]:
    """`changes` are calls of `change_setting`."""
    places = {(str(node.args[0]), *node.args[1:-1]) for node in changes}
    saved = [(setter, *key, read_setting(GETTER_OF[setter], *key)) for setter, *key in places]
    try:
        yield
    except BaseException:
        for setter, *key, value in saved:
            if read_setting(GETTER_OF[setter], *key) != value:
                change_setting(setter, *key, value)
        raise
