"""Sparse and MKL-DNN tensors in exported programs, and operators that look at storages."""

import io

import pytest
import torch
from torch import nn

import fxx
from fxx.export import Dim, ExportError, export

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def matrix(rows=4):
    return torch.randn(rows, 6).relu()


def reloaded(program):
    file = io.BytesIO()
    fxx.export.save(program, file)
    file.seek(0)
    return fxx.export.load(file)


def later_steps(program):
    yield from (program.module(), reloaded(program).module(), fxx.lower(program))
    yield program.run_decompositions({}).module()


FUNCTIONS = {
    "coo": lambda x: x.to_sparse(),
    "hybrid": lambda x: x.to_sparse(1).values() + 1,
    "and back": lambda x: (x * 2).to_sparse().to_dense() + 1,
    "product": lambda x: torch.sparse.mm(x.to_sparse(), x.T.sin()).relu(),
    "csr product": lambda x: x.to_sparse_csr() @ x.T,
    "sampled": lambda x: torch.sparse.sampled_addmm(x.to_sparse_csr(), x, x.T @ x),
    "arithmetic": lambda x: (x.to_sparse() * 2 + x.to_sparse()).t().coalesce(),
    "indices": lambda x: x.to_sparse().indices() * 2,
    "rows": lambda x: x.to_sparse_csr().crow_indices() + 1,
    "blocks": lambda x: x.to_sparse_bsr((1, 2)).values().sum(0),
    "columns": lambda x: x.to_sparse_csc().ccol_indices() + 1,
    "mkldnn": lambda x: x.to_mkldnn().relu().to_dense(),
    "zeros": lambda x: x + torch.zeros(x.shape, layout=torch.sparse_coo),
    "asks": lambda x: x * (s := x.to_sparse(1)).is_sparse * (1 + s.dense_dim()) + x.is_sparse,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_are_eagers_after_every_step(name, dynamic):
    torch.manual_seed(0)
    model = Call(FUNCTIONS[name])
    program = export(model, (matrix(),), dynamic_shapes=[({0: Dim.AUTO},)] if dynamic else None)
    x = matrix(7 if dynamic else 4)
    for module in later_steps(program):
        torch.testing.assert_close(module(x), model(x))
    assert program.graph.output_node().args[0][0].meta["val"].layout == model(x).layout


def test_an_adjacency_matrix_is_built_from_any_number_of_edges():
    def propagate(edges, weights, x):
        return torch.sparse.mm(torch.sparse_coo_tensor(edges, weights.exp(), (4, 4)), x + 1)

    def graph(count):
        return torch.randint(4, (2, count)), torch.rand(count), matrix()

    count = Dim("count")
    program = export(Call(propagate), graph(5), dynamic_shapes=[({1: count}, {0: count}, None)])
    args = graph(9)
    for module in later_steps(program):
        torch.testing.assert_close(module(*args), propagate(*args))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_argument(layout):
    model = Call(lambda a, x: (a @ x).tanh())
    program = export(model, (matrix().to_sparse(layout=layout), torch.randn(6, 3)))
    a, x = matrix().to_sparse(layout=layout), torch.randn(6, 3)
    for module in later_steps(program):
        torch.testing.assert_close(module(a, x), model(a, x))
    with pytest.raises((ValueError, RuntimeError), match=r"has layout torch\.strided"):
        program.module()(a.to_dense(), x)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("adjacency", matrix().to_sparse())
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return torch.sparse.mm(self.adjacency, self.linear(x))


def test_a_sparse_buffer():
    model, x = Convolution(), torch.randn(6, 3, requires_grad=True)
    program = export(model, (torch.randn(6, 3),))
    torch.testing.assert_close(fxx.lower(program)(x.detach()), model(x))
    gradients = [torch.autograd.grad(f(x).sum(), x) for f in (program.module(), model)]
    torch.testing.assert_close(*gradients)
    with pytest.raises(ExportError, match="'adjacency', which is not strided"):
        reloaded(program)


def change_values(x):
    values = x[0].clone()
    sparse = torch.sparse_coo_tensor(torch.arange(6)[None], values, (6,))
    values += 1
    return sparse.to_dense()


@pytest.mark.parametrize(
    "function",
    [change_values, lambda x: x.to_sparse().mul_(2), lambda x: x.to_sparse().values().add_(1)],
)
def test_writes_are_refused(function):
    with pytest.raises(ExportError, match=r"a write to a (part of a )?sparse tensor"):
        export(Call(function), (matrix(),))


def test_the_number_of_stored_elements_is_not_made_up():
    with pytest.raises(ExportError, match="_nnz"):
        export(Call(lambda x: x * x.to_sparse()._nnz()), (matrix(),))


def test_is_set_to_is_asked_again_on_each_call():
    model = Call(lambda a, b: a + a.is_set_to(b) + 2 * a.is_set_to(a.view(4, 6)))
    for module in later_steps(export(model, (matrix(), matrix()))):
        a, b = matrix(), matrix()
        torch.testing.assert_close(module(a, b), model(a, b))
        with pytest.raises(RuntimeError, match="is_set_to"):
            module(a, a)


def test_set_with_an_offset():
    model = Call(lambda x: torch.empty(0).set_(x * 2, 3, (2, 2), (5, 1)) + 1)
    program, x = export(model, (matrix(),)), matrix()
    for module in (program.module(), fxx.lower(program)):
        torch.testing.assert_close(module(x), model(x))


def test_a_batch_dimension_is_added_and_removed():
    def sum_rows(x):
        return torch._remove_batch_dim(torch._add_batch_dim(x, 0, 1).sum(0), 1, 4, 0)

    program, x = export(Call(sum_rows), (matrix(),)), matrix()
    for module in (program.module(), fxx.lower(program)):
        torch.testing.assert_close(module(x), x.sum(1))
