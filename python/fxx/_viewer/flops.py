"""The floating-point operations of a node, from its shapes.

A multiplication with its addition counts as two. Only products of matrices count, as is the custom:
those in linear layers, convolutions, attention and recurrent layers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from fxx.node import Node, map_arg

Shape = tuple[int, ...]
_Rule = Callable[[list[Any], Any], int]
"""From the arguments and the result, with shapes for tensors, to the multiplications."""


class _UnknownSizeError(Exception):
    pass


def flops_of(node: Node) -> int | None:
    """At the sizes of the example. None if they depend on data."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return 0
    schema = node.target._schema
    rule = _RULES.get(schema.name.removeprefix("aten::").removesuffix("_"))
    if rule is None:
        return 0
    named = [node.kwargs.get(a.name, a.default_value) for a in schema.arguments[len(node.args) :]]
    try:
        return 2 * rule(list(map_arg([*node.args, *named], _shapes_of)), _shapes_of(node))
    except _UnknownSizeError:
        return None


def example_size(size: int | torch.SymInt) -> int | None:
    """None if data decides it."""
    if isinstance(size, int):
        return size
    node: Any = size.node
    return int(node.hint) if node.has_hint() else None


def _shapes_of(node: Node) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return [convert(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        shape = tuple(map(example_size, value.shape))
        if None in shape:
            raise _UnknownSizeError
        return shape

    if "val" not in node.meta:
        raise _UnknownSizeError
    return convert(node.meta["val"])


def _product(left: int) -> _Rule:
    """Each element of the result sums over the last dimension of the argument at `left`."""
    return lambda args, result: math.prod(result) * int(args[left][-1])


def _convolution(transposed: bool | None) -> _Rule:
    """Each element on one side meets one slice of the weight. None asks the arguments."""

    def rule(args: list[Any], result: Shape) -> int:
        side: Shape = args[0] if (args[6] if transposed is None else transposed) else result
        return math.prod(side) * math.prod(tuple[int, ...](args[1][1:]))

    return rule


def _attention(args: list[Any], result: Any) -> int:
    query, key, value = args[:3]
    return int(math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _recurrent(args: list[Any], result: Any) -> int:
    """Each matrix meets each position once. A packed sequence has one more argument."""
    weights: list[Shape] = args[3] if isinstance(args[3], list) else args[2]
    return int(math.prod(args[0][:-1])) * sum(math.prod(w) for w in weights if len(w) == 2)


def _cell(args: list[Any], result: Any) -> int:
    return int(math.prod(args[0][:-1]) * (math.prod(args[2]) + math.prod(args[3])))


def _grouped(args: list[Any], result: Shape) -> int:
    """Two matrices are cut along the dimension that they share, and so meet only once."""
    left, right = args[:2]
    return int(math.prod(result[-2:] if len(left) == len(right) == 2 else result) * left[-1])


def _einsum(args: list[Any], result: Shape) -> int:
    """From left to right. An index that only one side has is summed first, for free."""
    terms, arrow, output = args[0].replace(" ", "").partition("->")
    operands = [_indices(t, shape) for t, shape in zip(terms.split(","), args[1], strict=True)]
    kept = set(output if arrow else (c for c in terms if terms.count(c) == 1))
    if "..." in output or not arrow:
        kept |= {index for operand in operands for index in operand if index.isdigit()}
    total, left = 0, operands[0]
    for position, right in enumerate(operands[1:], start=2):
        needed = kept.union(*operands[position:])
        summed = (left.keys() & right.keys()) - needed
        both = left | right
        left = {index: size for index, size in both.items() if index in needed}
        if summed:
            total += math.prod(left.values()) * math.prod(both[index] for index in summed)
    return total


def _indices(term: str, shape: Shape) -> dict[str, int]:
    """Those under an ellipsis are numbered from the right. A size of 1 is broadcast."""
    before, _, after = term.partition("...")
    hidden = map(str, reversed(range(len(shape) - len(before) - len(after))))
    return {i: size for i, size in zip([*before, *hidden, *after], shape, strict=True) if size != 1}


_FAMILIES: dict[str, _Rule] = {
    "linear matmul linalg_matmul mm bmm mv dot vdot _int_mm _scaled_mm": _product(0),
    "addmm baddbmm addmv _addmm_activation": _product(1),
    "addbmm": lambda args, result: math.prod(args[1]) * result[-1],
    "inner": lambda args, result: math.prod(result) * args[0][-1] if args[0] and args[1] else 0,
    "tensordot": lambda args, result: math.prod(result) * math.prod(args[0][d] for d in args[2]),
    "bilinear": lambda args, result: math.prod(result) * (args[0][-1] + 1) * args[1][-1],
    "einsum": _einsum,
    "_grouped_mm": _grouped,
    "fxx_int8::linear fxx_int8::conv": lambda args, result: math.prod(result + args[2][1:]),
    "conv1d conv2d conv3d": _convolution(False),
    "conv_transpose1d conv_transpose2d conv_transpose3d": _convolution(True),
    "convolution _convolution": _convolution(None),
    "scaled_dot_product_attention _scaled_dot_product_attention_math": _attention,
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu": _attention,
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention": _attention,
    "lstm gru rnn_tanh rnn_relu": _recurrent,
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": _cell,
}
_RULES = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}
