"""`mode="reduce-overhead"` against eager, on calls that are known to be replays."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fxx
from compile_helpers import outcome
from cuda_helpers import randn, replaying, replays, report

CALLS = 8


def mlp():
    layers = nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 16), nn.BatchNorm1d(16)
    return nn.Sequential(*layers).cuda().eval()


def work(x):
    return (x.sin() @ x.mT).cumsum(-1) + 1


def check(fn, make=lambda: (randn(4, 16),), compiled=None, graphs=1, **options):
    """All results are kept until the end, and the last call must launch so many graphs."""
    compiled = compiled or replaying(fn, **options)
    calls = [make() for _ in range(CALLS)]
    copies = copy.deepcopy(calls)
    results = [compiled(*args) for args in calls[:-1]]
    before = replays(compiled)
    results.append(compiled(*calls[-1]))
    assert replays(compiled) - before == graphs, report(compiled)
    expected = [fn(*args) for args in copies]
    assert_close((results, calls), (expected, copies), rtol=1e-4, atol=1e-4)
    assert [t.stride() for t in tree_leaves(results[-1]) if isinstance(t, torch.Tensor)] == [
        t.stride() for t in tree_leaves(expected[-1]) if isinstance(t, torch.Tensor)
    ]
    return compiled


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_outlive_later_calls(mode):
    model = mlp()
    with mode():
        compiled = check(model, fullgraph=True)
    assert replays(compiled) == CALLS - 3
    assert "CUDA graphs: 1" in str(fxx.explain(compiled)(randn(4, 16)))


def test_other_spellings_of_the_mode():
    model = mlp()
    check(model, compiled=fxx.compile(model, mode="max-autotune"))
    check(model, compiled=fxx.compile(model, options={"triton.cudagraphs": True}))
    check(model, compiled=pickle.loads(pickle.dumps(replaying(model))))
    check(model, compiled=fxx.compile(model), graphs=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m[0].weight.data.mul_(2),
        lambda m: m[4].running_var.add_(1),
        lambda m: setattr(m[0].weight, "data", randn(32, 16)),
        lambda m: setattr(m[4], "running_mean", randn(16)),
        lambda m: m.load_state_dict(mlp().state_dict(), assign=True),
        lambda m: m.cpu().cuda(),
        lambda m: m[0].register_forward_hook(lambda *args: args[2] * 3),
        lambda m: m.train(),
    ],
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_weights_stay_live(change, is_frozen):
    model = mlp().requires_grad_(not is_frozen)
    compiled = check(model)
    change(model)
    check(model, compiled=compiled)


def test_input_that_stays_for_long_and_then_moves():
    compiled, x = replaying(work), randn(4, 16)
    for _ in range(30):
        assert_close(compiled(x.normal_()), work(x))
    check(work, compiled=compiled)


def test_sizes_that_take_turns_get_a_graph_each():
    model = mlp()
    compiled = replaying(model)
    inputs = [randn(rows, 16) for rows in [2, 3, 5] * 6]
    results = [compiled(x) for x in inputs[:-3]]
    before = replays(compiled)
    results += [compiled(x) for x in inputs[-3:]]
    assert replays(compiled) == before + 3
    assert_close(results, [model(x) for x in inputs])


@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_numbers_are_never_stale(wrap):
    def scaled(x, factor):
        return work(x * factor)

    compiled, x = replaying(scaled), randn(4, 16)
    for factor in [1.5, 2.5] * 6 + [0.5, 1.5]:
        assert_close(compiled(x, wrap(factor)), scaled(x, wrap(factor)), rtol=1e-4, atol=1e-4)
    assert replays(compiled) > 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: randn(16, 4).t(),
        lambda: randn(9, 40)[1::2, 3:19],
        lambda: randn(16).expand(4, 16),
        lambda: randn(4, 16, dtype=torch.float64),
    ],
)
def test_inputs_of_any_layout(make):
    check(work, lambda: (make(),))


def test_results_alias_as_in_eager():
    def views(x):
        y = work(x)
        z = y.exp2()
        return y, y[1:], y.t(), y.detach(), y, z[1], z[2:], x[2], x.detach(), x.size(0), x[:0] + 1

    def aliasing(x, results):
        tensors = [x, *(t for t in results if isinstance(t, torch.Tensor))]
        return [
            [
                (a is b, a._base is b, a.is_set_to(b), a.untyped_storage() is b.untyped_storage())
                for b in tensors
            ]
            + [a.storage_offset(), a._is_view()]
            for a in tensors
        ]

    compiled = check(views, lambda: (randn(5, 16)[1:],))
    x = randn(6, 16)[2:]
    assert aliasing(x, compiled(x)) == aliasing(x, views(x))


def test_writes_happen_once_and_count_in_versions():
    def remember(cache, position, x):
        cache[1].index_copy_(0, position, work(x).sum(0, keepdim=True))
        position.add_(1)
        return cache.mul_(0.5), cache.sum()

    compiled = replaying(remember, fullgraph=True)
    states = [(torch.zeros(2, 12, 4).cuda(), torch.zeros(1).long().cuda()) for _ in range(2)]
    for _ in range(CALLS):
        x = randn(4, 16)
        actual = compiled(*states[0], x)
        assert actual[0] is states[0][0]
        assert_close((actual, states[0]), (remember(*states[1], x), states[1]))
        assert [t._version for t in states[0]] == [t._version for t in states[1]]
    assert replays(compiled) == CALLS - 3


def test_input_that_comes_to_share_memory_with_a_written_one():
    def update(state, x):
        state.add_(1)
        return work(x)

    compiled, state = replaying(update), randn(4, 16)
    others = [randn(4, 16) for _ in range(CALLS)]
    for x in [*others, torch.from_dlpack(state), state[:]]:
        assert_close(compiled(state, x), work(x))
    assert replays(compiled) > 0 or "shares memory" in report(compiled)


def test_random_draws_are_eagers():
    def noisy(x):
        return F.dropout(work(x)) + torch.rand_like(x)[:, :4]

    compiled, x = replaying(noisy), randn(4, 16)

    def draws(fn):
        torch.manual_seed(1)
        return [(fn(x), randn(2)) for _ in range(CALLS)]

    assert_close(draws(compiled), draws(noisy))
    assert_close(draws(compiled), draws(noisy))
    assert replays(compiled) == 2 * CALLS - 3


def test_other_generators_advance():
    def story(wrap):
        torch.manual_seed(1)
        generator = torch.Generator("cuda").manual_seed(2)

        def noisy(x):
            own = torch.rand(4, device="cuda", generator=generator)
            return work(work(x) + own) * torch.rand(())

        call = wrap(noisy)
        return call, [call(torch.ones(4, 16).cuda()) for _ in range(CALLS)]

    compiled, results = story(replaying)
    assert_close(results, story(lambda fn: fn)[1], rtol=1e-4, atol=1e-4)
    assert replays(compiled) > 0


@torch.library.custom_op("cuda_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    counted.calls += 1
    return x + 1


BARRIERS = {
    "item": lambda y: y + y.max().gt(-1e9).item(),
    "mask": lambda y: y + y[y > 0].sum(),
    "cpu": lambda y: y.cpu().neg().cuda(),
    "host scalar": lambda y: y + torch.tensor(2.0).to("cuda", non_blocking=True),
    "list index": lambda y: y[[3, 2, 1, 0]],
    "branch": lambda y: y if y.isfinite().all() else -y,
    "inverse": lambda y: torch.linalg.inv(y * 1e-3 + torch.eye(4, device="cuda")),
    "write by mask": lambda y: y.index_put((y > 0,), y[0, 0].expand(1)),
    "custom": counted,
    "view_as_complex": lambda y: torch.view_as_complex(y.view(4, 2, 2)).cpu().real.cuda(),
}


@pytest.mark.parametrize("name", BARRIERS)
def test_what_cannot_be_replayed_runs_between_two_graphs(name):
    counted.calls = 0
    check(lambda x: work(BARRIERS[name](work(x))), graphs=2)
    assert counted.calls == (2 * CALLS if name == "custom" else 0)
    assert randn(4).isfinite().all()  # A failed capture has left the generator fit for use.


def test_error_that_the_host_sees_is_eagers():
    def solve(state, x):
        state.add_(1)
        return work(torch.linalg.cholesky(x.abs().add(0).mul(x.sign())))

    compiled, states = replaying(solve), (torch.zeros(2).cuda(), torch.zeros(2).cuda())
    for sign in [1] * CALLS + [-1]:
        x = sign * torch.eye(4).cuda()
        results = outcome(compiled, states[0], x), outcome(solve, states[1], x)
        assert_close(*states)
    assert results[0] == results[1]
    assert results[0][0] == "_LinAlgError"


def test_gradients_come_from_the_executor():
    model, x = mlp(), randn(4, 16)
    compiled = check(model)
    with torch.enable_grad():
        for _ in range(4):
            assert_close(
                *(torch.autograd.grad(f(x).sum(), model[0].weight) for f in (compiled, model))
            )
    assert "gradients are needed" in report(compiled)


def test_autocast_casts_the_present_weights():
    model, x = mlp(), randn(4, 16)
    compiled = replaying(model)
    for _ in range(CALLS):
        model[0].weight.normal_()
        with torch.autocast("cuda", torch.bfloat16):
            assert_close(compiled(x), model(x))
    assert replays(compiled) == CALLS - 3


def test_change_of_precision_is_followed():
    def product(x):
        return (x @ x).t().contiguous() @ x

    compiled, x = replaying(product), randn(256, 256)
    try:
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            for _ in range(4):
                assert_close(compiled(x), product(x))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert replays(compiled) > 1


def test_streams_and_threads():
    model = mlp()
    compiled = replaying(model)
    inputs = [randn(4, 16) for _ in range(240)]
    expected = [model(x) for x in inputs]
    streams = [torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.default_stream()]
    torch.cuda.synchronize()

    def call(i):
        with torch.no_grad(), torch.cuda.stream(streams[i % 3]):
            x = torch.zeros_like(inputs[i])
            torch.cuda._sleep(200_000)  # Work on any other stream would read the zeros.
            return compiled(x.copy_(inputs[i]))

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(len(inputs))))
    torch.cuda.synchronize()
    assert_close(results, expected)
    assert replays(compiled) > 150


def test_replay_never_waits_for_the_gpu():
    model, x = mlp(), randn(4, 16)
    modules = check(model), check(model, compiled=fxx.compile(model), graphs=0)
    torch.cuda._sleep(500_000_000)
    for module in modules:
        module(x)
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("wrap", [replaying, fxx.compile, lambda m: fxx.lower(m, (randn(4, 16),))])
def test_inside_the_callers_own_graph(wrap):
    model, x = mlp(), randn(4, 16)
    fast, graph = wrap(model), torch.cuda.CUDAGraph()
    for _ in range(CALLS):
        fast(x)
    with torch.cuda.graph(graph):
        y = fast(x)
    fxx.reset()
    x.normal_()
    graph.replay()
    assert_close(y, model(x))


def test_freeing_the_workspaces_of_cublas_harms_nothing():
    def deep(x):
        return (x @ x.t()).sin().cumsum(0)

    compiled = check(deep, lambda: (randn(8, 65536) * 0.01,))
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    check(deep, lambda: (randn(8, 65536) * 0.01,), compiled)


def test_graphs_share_their_memory_and_give_it_back():
    def wide(x):
        return (x[:, None] * x).cumsum(0).sum(0)

    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    check(work)
    before, each = reserved(), 2 * 4096 * 4096 * 4
    compiled = replaying(wide, dynamic=True)
    for size in range(4096, 4090, -1):
        for _ in range(4):
            compiled(randn(size))
    assert replays(compiled) >= 6
    assert each <= reserved() - before < 2 * each
    del compiled
    assert reserved() - before < each / 8
