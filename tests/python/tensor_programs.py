"""Writes seeded modules that take views, write through them and keep state, and calls for them.

A program is *exact* or *smooth*. An exact one works on small multiples of a half, so that no order
of summation rounds, and may therefore compare and truncate. A smooth one has layers that round, and
nothing that would turn a rounding error into a jump.
"""

import copy
import linecache
import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

# In a template `a` and `b` are tensors, `c` is one that shares no memory with `a`, `d` and `e` are
# dimensions of `a`, and `i` is an index. The first three lists may give the memory of `a`.
VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.t()",
    "{a}.mT",
    "{a}.movedim({d}, {e})",
    "{a}.select({d}, {i})",
    "{a}[:, -1]",
    "{a}[1:]",
    "{a}[:1]",
    "{a}[..., ::2]",
    "{a}[..., 1:3]",
    "{a}.narrow({d}, 0, 1)",
    "{a}.unsqueeze({d})",
    "{a}.diagonal({i}, {d}, {e})",
    "{a}.chunk(2, {d})[{i}]",
    "{a}.split([1, 3], {d})[{i}]",
    "{a}.unflatten({d}, (2, 2))",
    "{a}.view_as({a})",
    "{a}.detach()",
]
RARE_VIEWS = [
    "{a}.view(-1)",
    "{a}.squeeze({d})",
    "{a}.unbind({d})[{i}]",
    "{a}.tensor_split(2, {d})[{i}]",
    "{a}.expand(2, *{a}.shape)[{i}]",
    "{a}.unfold({d}, 2, 2)",
    "{a}.as_strided((2,), (1,))",
    "{a}.as_strided((2, 2), (1, 2), 1)",
    "{a}.data",
    "{a}.real",
    "{a}.conj()",
    "+{a}",
    "torch.einsum('...i->i...', {a})",
    "torch.einsum('...ii->...i', {a})",
    "torch.meshgrid({a}, {b}.to({a}.dtype), indexing='ij')[0][:, 0]",
    "torch.broadcast_tensors({b}.sum(), {a})[1]",
    "torch.atleast_2d({b}, {a})[1]",
    "F.dropout({a}, 0.5, False)",
    "{a}.view_as({a}).transpose_({d}, {e})",
    "{a}.detach().unsqueeze_({d})",
    "{a}.unsafe_chunk(2, {d})[{i}]",
    "{a}.hsplit(2)[{i}]",
    "{a}.sum_to_size({a}.shape)",
    "{a}[{a}.shape[0] // 2 :]",
    "torch.view_as_real(torch.view_as_complex({a}.unflatten(-1, (-1, 2))))",
    "torch.cartesian_prod({a})",
]
VIEWS_OR_COPIES = [
    "{a}.reshape(-1)",
    "{a}.reshape(2, -1)",
    "{a}.reshape_as({b})",
    "{a}.flatten({d})",
    "{a}.flatten(0, {d})",
    "{a}.ravel()",
    "{a}.contiguous()",
    "{a}.contiguous()",
    "{a}.contiguous(memory_format=torch.channels_last)",
    "{a}.to(memory_format=torch.contiguous_format)",
    "{a}.to({dtype})",
    "{a}.type_as({b})",
]
VALUES = [
    "{a} + {b}",
    "{a} - {b}",
    "{a} * 2",
    "{a} + 1",
    "{a} * {b}.clamp(-2, 2).round()",
    "-{a}",
    "{a}.relu()",
    "{a}.clone()",
    "{a}.clone(memory_format=torch.contiguous_format)",
    "torch.maximum({a}, {b})",
    "{a}.sum({d})",
    "{a}.sum({d}, keepdim=True)",
    "{a}.amax({d})",
    "{a}.flip({d})",
    "{a}.roll(1, {d})",
    "{a}.tril()",
    "{a}.repeat_interleave(2, {d})",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {b}], {d})",
    "F.pad({a}, (1, 0))",
    "torch.zeros_like({a})",
    "{a}.new_ones({a}.shape)",
    "{a} + torch.arange({a}.shape[-1])",
    "{a} * {a}.shape[{d}]",
    "{a}.index_select({d}, torch.tensor([0, 0]))",
    "{a}.float() @ {b}.float().clamp(-2, 2).round().mT",
    "self.linear({a}.float())",
    "self.conv1d({a}.float())",
    "self.conv2d({a}.float())",
    "F.max_pool2d({a}.float(), 2, 1, 1)",
]
EXACT_VALUES = [
    "{a} > {b}",
    "torch.where({a} > 0, {a}, {b})",
    "{a}.masked_fill({b} < 0, 3)",
    "{a}.floor()",
    "{a}.cumsum({d})",
    "{a}.sort({d}).values",
    "{a}[None][{a}[None] > 0].sum()",
    "{a}.nan_to_num(0, 9, -9).clamp(-99, 99).to({integer})",
    "F.dropout({a}, 0.5, True)",
]
SMOOTH_VALUES = [
    "{a}.tanh()",
    "{a}.sigmoid() * {b}",
    # ATen's own kernels disagree on the GELU of infinity, and on attention whose scores are NaN.
    "F.gelu({a}.clamp(-99, 99))",
    "F.silu({a})",
    "{a}.mean({d})",
    "{a}.softmax({d})",
    "F.scaled_dot_product_attention({a}.nan_to_num().tanh(), {b}.nan_to_num().tanh(), {b})",
    "F.avg_pool2d({a}, 2, 1, 1)",
    "self.layer_norm({a}.float())",
    "self.group_norm({a}.float())",
    "self.batch_norm({a}.float())",
    "self.batch_norm(self.conv1d({a}.float()))",
    "self.instance_norm({a}.float())",
    "self.instance_norm.running_mean * 2",
    "self.batch_norm.running_var + 1",
]
WRITES = [
    "{a}.add_(1)",
    "{a}.mul_(2)",
    "{a}.neg_()",
    "{a}.relu_()",
    "{a}.clamp_(-1, 2)",
    "{a}.zero_()",
    "{a}.fill_({b}.sum().clamp(-3, 3).nan_to_num())",
    "{a}.add_({c})",
    "{a}.sub_({c}, alpha=2)",
    "{a} += {c}",
    "{a}.copy_({c}.nan_to_num(0, 9, -9).clamp(0, 99))",
    "{a}[{i}] = 3",
    "{a}[..., :1] = -2",
    "{a}[..., {i}] += 1",
    "{a}[torch.tensor([0])] = 4",
    "{a}.index_fill_({d}, torch.tensor([0]), 2)",
    "{a}.index_add_({d}, torch.tensor([0, 0]), {a}.index_select({d}, torch.tensor([0, 0])))",
    "{a}.tril_()",
    "F.hardtanh({a}, inplace=True)",
    "torch.add({c}, torch.ones_like({a}), out={a})",
    "torch.sum(torch.stack([{c}.expand_as({a})] * 2), 0, out={a})",
    "torch._foreach_add_([{a}, {b}], 1)",
    "torch._foreach_mul_([{a}, {b}], [2, -1])",
    "torch._foreach_copy_([{a}, {b}], [{a} + 1, {b} * 2])",
    "torch.cat([{c}[:1], {c}[1:]], out={a}.view_as({c}))",
    "torch.neg({c}.expand_as({a}), out={a})",
    "{a}.expand(2, *{a}.shape).fill_(2)",
    "{a}.view(torch.int32).bitwise_and_(0x7FFFFFFF)",
    "{a}.scatter_add_({d}, torch.zeros_like({a}, dtype=torch.long), torch.ones_like({a}))",
    "{a}.index_put_((torch.tensor([0, 0]),), {a}.new_ones(()), accumulate=True)",
    "{a}.addcmul_({c}, {a}.clamp(-1, 1).round())",
    "with torch.no_grad(): {a}.sub_(1)",
    "self.total.add_({a}.sum().clamp(-3, 3).nan_to_num())",
    "self.last = {state}",
    "self.total, self.last = self.last, {state}",
]
EXACT_WRITES = [
    "{a}.masked_fill_({a} > 0, 1)",
    "{a}[None][{a}[None] < 0] = 2",
    "{a}.cumsum_({d})",
    "{a}.bernoulli_(0.5)",
]
SMOOTH_WRITES = ["{a}.tanh_()", "F.silu({a}, inplace=True)"]

# A large epsilon keeps rows of nearly equal numbers from magnifying their rounding.
LAYERS = {
    "linear": nn.Linear(4, 4),
    "conv1d": nn.Conv1d(4, 4, 3, padding=1),
    "conv2d": nn.Conv2d(4, 4, 1),
    "layer_norm": nn.LayerNorm(4, eps=0.1),
    "group_norm": nn.GroupNorm(2, 4, eps=0.1),
    "batch_norm": nn.BatchNorm1d(4, eps=0.1),
    "instance_norm": nn.InstanceNorm1d(4, eps=0.1, track_running_stats=True),
}
SHAPES = [("n", 4), ("n", 4), ("n", "m", 4), ("n", 4, "m"), ("n", 4, "m", 2), (4, "n"), ("n",)]
FLOATS = [torch.float32] * 5 + [torch.float64]
NARROW_FLOATS = [torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32]
LAYOUTS = ["permuted", "permuted", "gaps", "offset"]
NOT_FINITE = [math.nan, math.inf, -math.inf]


@dataclass
class Arguments:
    """The inputs of one call, as views of blocks of memory that can be made again."""

    blocks: list
    views: list  # The index of a block, and the arguments of `as_strided`.

    def make(self):
        blocks = [block.clone() for block in self.blocks]
        return blocks, tuple(blocks[index].as_strided(*view) for index, *view in self.views)

    def __str__(self):
        return ", ".join(f"{self.blocks[i].dtype} {view} of block {i}" for i, *view in self.views)


def strides_for(rng, shape, layout):
    order = list(range(len(shape)))
    if layout == "permuted":
        rng.shuffle(order)
    strides, step = [0] * len(shape), 1
    gap = rng.choice(order) if layout == "gaps" else None
    for d in reversed(order):
        strides[d] = step = step * (2 if d == gap else 1)
        step *= max(shape[d], 1)
    return strides, step


class Program:
    """`model()` makes the module anew. `calls` starts with two that are like `example`."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        torch.manual_seed(seed)
        rng = self.rng
        self.is_exact = rng.random() < 0.65
        self.floats = FLOATS + NARROW_FLOATS if self.is_exact else FLOATS
        shape = rng.choice(SHAPES)
        self.shapes = [shape, shape if rng.random() < 0.7 else rng.choice(SHAPES)]
        others = self.floats + INTEGERS if self.is_exact else self.floats
        self.dtypes = [rng.choice(self.floats), rng.choice(others)]
        self.is_finite = rng.random() < 0.8
        sizes = {"n": rng.choice([2, 3, 3, 3, 4, 1, 1, 0]), "m": rng.choice([2, 3, 5, 1])}
        layouts = [rng.choice(LAYOUTS) if rng.random() < 0.3 else "dense" for _ in "xy"]
        layout_seed = rng.random()

        def arguments(layouts=layouts, layout_seed=layout_seed, **changed):
            return self.arguments({**sizes, **changed}, layouts, random.Random(layout_seed))

        self.example = arguments()
        self.prototype = self.parts()
        self.write([self.example, arguments(n=6, m=7)])
        self.calls = [arguments(), arguments()]
        varied = [
            arguments([rng.choice(LAYOUTS), rng.choice(LAYOUTS)], rng.random()),
            arguments(n=rng.choice([2, 5]), m=rng.choice([2, 4])),
            arguments(**{rng.choice("nnm"): 1}),
            arguments(**{rng.choice("nnm"): rng.choice([0, 1])}, layouts=["permuted", "dense"]),
            self.aliased(arguments()),
        ]
        rng.shuffle(varied)
        self.calls += [call for call in varied if call and self.eager_accepts(call)]

    def arguments(self, sizes, layouts, layout_rng):
        blocks, views = [], []
        for names, dtype, layout in zip(self.shapes, self.dtypes, layouts, strict=True):
            shape = [sizes.get(name, name) for name in names]
            strides, length = strides_for(layout_rng, shape, layout)
            block = (torch.randint(-6, 7, (length + 4,)) / 2).to(dtype)
            if not self.is_finite and dtype.is_floating_point:
                block[self.rng.randrange(length)] = self.rng.choice(NOT_FINITE)
            views.append((len(blocks), shape, strides, 3 if layout == "offset" else 0))
            blocks.append(block)
        return Arguments(blocks, views)

    def aliased(self, call):
        """The second input becomes the first, or overlaps it."""
        if self.shapes[0] != self.shapes[1] or self.dtypes[0] != self.dtypes[1]:
            return None
        first = call.views[0]
        return Arguments(call.blocks[:1], [first, (*first[:3], first[3] + self.rng.choice([0, 1]))])

    def parts(self):
        module = nn.Module()
        module.register_buffer("total", torch.randint(-3, 4, (4,)).float())
        module.register_buffer("last", torch.randint(-3, 4, (4,)).float())
        if self.rng.random() < 0.05:
            module.register_buffer("part", module.total[1:])
        return module

    def add_layers(self, line, modules):
        for name, layer in LAYERS.items():
            if f"self.{name}" in line and not hasattr(self.prototype, name):
                layer = copy.deepcopy(layer).requires_grad_(False).train(self.rng.random() < 0.5)
                for parameter in layer.parameters():
                    parameter.copy_(torch.randint(-1, 3, parameter.shape))
                for module in (self.prototype, *modules):
                    module.add_module(name, copy.deepcopy(layer))

    def template(self):
        """A template, and whether it gives a view, gives a value or writes."""
        values, writes = (
            (EXACT_VALUES, EXACT_WRITES) if self.is_exact else (SMOOTH_VALUES * 2, SMOOTH_WRITES)
        )
        choices = [
            (VIEWS, "view"),
            (RARE_VIEWS, "view"),
            (VIEWS_OR_COPIES, "view"),
            (VALUES + values, "value"),
            (WRITES + writes, "write"),
        ]
        templates, kind = self.rng.choices(choices, [4, 1.5, 3, 8, 6])[0]
        return self.rng.choice(templates), kind

    def statement(self, scopes, memory):
        """`memory` has a key for each variable. Those with different keys never overlap."""
        rng, names = self.rng, list(memory)
        a, b = (rng.choice(names[-2:] if rng.random() < 0.5 else names) for _ in "ab")
        template, kind = self.template()
        rank = max(eval(a, scopes[0]).dim(), 1)
        # Eager's result is undefined where a write overlaps what it reads.
        c = b if memory[a] != memory[b] else f"{b}.clone()"
        states = [name for name in names if all(self.may_be_state(eval(name, s)) for s in scopes)]
        line = template.format(
            a=a,
            b=b,
            c=c,
            d=rng.randrange(rank),
            e=rng.randrange(rank),
            i=rng.choice([0, 0, 1, -1]),
            dtype=rng.choice(self.floats),
            integer=rng.choice(INTEGERS),
            state=rng.choice([*states, "self.total"]) + rng.choice(["", "", " + 1"]),
        )
        if kind == "write":
            return line, None
        name = f"v{len(memory)}"
        return f"{name} = {line}", (name, memory[a] if kind == "view" else name)

    @staticmethod
    def may_be_state(tensor):
        return tensor.shape == (4,) and tensor.dtype == torch.float32

    def write(self, trials):
        """Keeps the statements that eager accepts at two sets of sizes."""
        scopes = [
            {"torch": torch, "F": F, "self": copy.deepcopy(self.prototype)}
            | dict(zip("xy", trial.make()[1], strict=True))
            for trial in trials
        ]
        # A call may pass any memory as an input, and an earlier one may have left it in the state.
        state = [f"self.{name}" for name in self.prototype._buffers]
        state = state if self.rng.random() < 0.3 else []
        memory = dict.fromkeys([*state, "y", "x"], "outer")
        lines, length = [], self.rng.randint(3, 9)
        while len(lines) < length:
            line, variable = self.statement(scopes, memory)
            self.add_layers(line, [scope["self"] for scope in scopes])
            try:
                code = compile(line, "<trial>", "exec")
                for scope in scopes:
                    exec(code, scope)
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue
            lines.append(line)
            memory.update([variable] if variable else [])
        names = list(memory)
        results = [name for name in names[:-1] if self.rng.random() < 0.4] + names[-1:]
        self.define([*lines, f"return {', '.join(results)},"])

    def define(self, lines):
        self.source = "def forward(self, x, y):\n" + "".join(f"    {line}\n" for line in lines)
        # Errors quote their line from here.
        file = "tensor_program.py"
        linecache.cache[file] = len(self.source), None, self.source.splitlines(True), file
        scope = {"torch": torch, "F": F}
        exec(compile(self.source, file, "exec"), scope)
        for name in LAYERS:
            if f"self.{name}" not in self.source and hasattr(self.prototype, name):
                delattr(self.prototype, name)
        self.prototype.__class__ = type("Model", (nn.Module,), {"forward": scope["forward"]})

    def model(self):
        return copy.deepcopy(self.prototype)

    def eager_accepts(self, call):
        try:
            self.model()(*call.make()[1])
        except (RuntimeError, IndexError, ValueError):
            return False
        return True

    def dynamic_shapes(self, dim):
        return [{d: dim for d, n in enumerate(shape) if n in ("n", "m")} for shape in self.shapes]
