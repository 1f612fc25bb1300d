"""Outer state changes between calls. Unless a story says otherwise, graphs run before and after."""

import collections
import functools
import operator
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn

import compile_helpers
import fxx
from compile_helpers import around, assert_same, check_one_graph, thrice, thrice_cached

GAIN = 2.0
check_story = functools.partial(compile_helpers.check_story, on_kernels=True)


def test_forward_hook_added_after_first_call():
    """A forward hook added to a layer after compiling runs and changes the output."""

    def story(wrap):
        model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        seen = []

        def hook(module, args, out):
            seen.append(out.detach())
            return out * 0.5

        def change():
            model[0].register_forward_hook(hook)

        return around(change, wrap(model), torch.randn(3)), seen

    check_story(story)


def test_flag_on_child_module_toggled():
    """A boolean on a child module selects the branch on every call."""

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.active = True

        def forward(self, x):
            return x + x.sin() if self.active else x * 1

    def story(wrap):
        model = nn.Sequential(nn.Linear(3, 3), Residual())
        fn, x, seen = wrap(model), torch.randn(3), []
        for active in (True, False, True):
            model[1].active = active
            seen.append(thrice_cached(fn, x))
        return seen

    check_story(story)


def test_many_models_compiled_one_after_another():
    """Separately compiled models do not use up each other's recompile budget."""

    def build(width):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.head = nn.Linear(2, width)

            def forward(self, x):
                return self.head(x).relu()

        return Net()

    x = torch.randn(2)
    for width in range(1, 13):
        model = build(width)
        assert_same(fxx.compile(model, fullgraph=True)(x), model(x))


def test_checkpoint_of_compiled_model_loads_into_plain_model():
    """The state_dict of a compiled module has the keys of the original."""
    model, fresh = nn.Sequential(nn.Linear(3, 2)), nn.Sequential(nn.Linear(3, 2))
    fresh.load_state_dict(fxx.compile(model).state_dict())
    x = torch.randn(3)
    assert_same(fresh(x), model(x))


def test_private_random_generator_advances():
    """A random.Random object gives a new draw per call and ends in eager's state."""

    def story(wrap):
        rng = random.Random(7)
        fn = wrap(lambda x: (x * rng.uniform(1, 2)).sin() + 1)
        return [fn(torch.ones(2)) for _ in range(5)], rng.random()

    check_story(story, captured=False)


def test_value_error_of_an_operator_reaches_the_handler():
    """An operator that fails only for some values falls into the except clause."""

    def fn(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return torch.linalg.cholesky(matrix + 2 * torch.eye(2))

    def story(wrap):
        run = wrap(fn)
        return thrice(run, torch.eye(2)), thrice(run, -torch.eye(2))

    check_story(story, captured=False, on_kernels=False)  # There is no kernel for this.


def test_recurrent_layer_inside_one_graph():
    """A model with a GRU in the middle compiles to one graph."""
    rnn, head = nn.GRU(3, 4), nn.Linear(4, 2)
    check_one_graph(lambda x: head(rnn(x.tanh())[0]))


def test_tensor_in_thread_local_storage():
    """A tensor kept in threading.local is read afresh inside one graph."""

    def story(wrap):
        local = threading.local()
        local.mask = torch.ones(3)

        def change():
            local.mask = torch.tensor([1.0, 0.0, 1.0])

        return around(change, wrap(lambda x: x * local.mask + 1), torch.randn(3))

    check_story(story)


def test_stale_global(monkeypatch):
    """A rebound global is seen by the next call."""

    def story(wrap):
        def set_gain(value):
            monkeypatch.setitem(globals(), "GAIN", value)

        set_gain(2.0)
        return around(lambda: set_gain(5.0), wrap(lambda x: x * GAIN + 1), torch.ones(2))

    check_story(story)


def test_stale_closure_cell():
    """A closure cell that changes from 1 to 1.0 changes the result's dtype."""

    def story(wrap):
        offset = 1

        def change():
            nonlocal offset
            offset = 1.0

        return around(
            change, wrap(lambda x: (x + offset, x.float().sin() * offset)), torch.arange(3)
        )

    check_story(story)


def test_stale_list_contents():
    """Replacing and appending items of a list of functions is seen."""

    def story(wrap):
        steps = [torch.sin, torch.exp]

        @wrap
        def fn(x):
            for step in steps:
                x = step(x)
            return x

        x = torch.randn(3)
        replaced = around(lambda: operator.setitem(steps, 0, torch.cos), fn, x)
        return replaced, around(lambda: steps.append(torch.neg), fn, x)

    check_story(story)


def test_stale_dict_order():
    """Reordering a dict without changing its items changes the iteration."""

    def story(wrap):
        parts = {"a": torch.zeros(2), "b": torch.ones(2)}
        fn = wrap(lambda x: torch.cat([x + part for part in parts.values()]))
        return around(lambda: parts.update(a=parts.pop("a")), fn, torch.randn(2))

    check_story(story)


def test_stale_method_patched_on_class():
    """A method replaced on its class is used by the next call."""

    def story(wrap):
        class Scaler:
            def apply(self, x):
                return x * 2

        def change():
            Scaler.apply = lambda self, x: x - 7

        scaler = Scaler()
        return around(change, wrap(lambda x: scaler.apply(x) + 1), torch.randn(3))

    check_story(story)


def test_stale_default_argument():
    """Changed positional and keyword defaults of a callee are seen."""

    def story(wrap):
        def affine(x, gain=2.0, *, shift=0.0):
            return x * gain + shift

        fn, x = wrap(lambda x: affine(x).sin()), torch.randn(3)
        first = around(lambda: setattr(affine, "__defaults__", (5.0,)), fn, x)
        return first, around(lambda: affine.__kwdefaults__.update(shift=1.0), fn, x)

    check_story(story)


def test_stale_train_and_eval():
    """Switching one child to eval freezes its statistics from the next call on."""

    def story(wrap):
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        results = around(model[1].eval, wrap(model), torch.randn(4, 3))
        return results, dict(model.named_buffers())

    check_story(story)


def test_stale_hook_removed_and_added():
    """A pre-hook stops acting once removed, and a later one starts acting."""

    def story(wrap):
        layer = nn.Linear(3, 3)
        handle = layer.register_forward_pre_hook(lambda module, args: args[0] * 2)

        def add():
            layer.register_forward_pre_hook(lambda module, args: args[0] + 1)

        fn, x = wrap(lambda x: layer(x).tanh()), torch.randn(3)
        return around(handle.remove, fn, x), around(add, fn, x)

    check_story(story)


def test_stale_data_swapped():
    """Swapping a parameter's .data for another shape is seen by size arithmetic."""

    def story(wrap):
        weight = nn.Parameter(torch.randn(2, 3))

        def change():
            weight.data = torch.randn(5, 3)

        fn = wrap(lambda x: weight @ x / weight.shape[0])
        return around(change, fn, torch.randn(3))

    check_story(story)


def test_stale_input_aliasing():
    """Distinct, identical and overlapping inputs each behave as in eager."""

    def fn(a, b):
        a.mul_(2)
        return a + b + (10 if a is b else 0)

    def story(wrap):
        run = wrap(fn)
        a, b, c, base = torch.ones(3), torch.ones(3), torch.ones(3), torch.ones(4)
        pairs = [(c, c), (a, b), (base[:3], base[1:]), (c, c)]
        return [thrice_cached(run, *pair) for pair in pairs], a, b, c, base

    check_story(story)


def test_stale_autocast():
    """Entering and leaving autocast changes the dtypes seen inside the function."""

    def fn(x):
        y = x @ x.t()
        return y, torch.ones(2, dtype=y.dtype)

    def story(wrap):
        run, x, seen = wrap(fn), torch.randn(2, 3), []
        for enabled in (False, True, False):
            with torch.autocast("cpu", dtype=torch.bfloat16, enabled=enabled):
                seen.append(thrice_cached(run, x))
        return seen

    check_story(story)


def test_stale_default_dtype():
    """A new default dtype applies to tensors made inside the function."""

    def story(wrap):
        fn = wrap(lambda x: (x / 2, torch.tensor([0.1, 0.2])))
        previous = torch.get_default_dtype()
        try:
            return around(lambda: torch.set_default_dtype(torch.float64), fn, torch.arange(3))
        finally:
            torch.set_default_dtype(previous)

    check_story(story)


def test_stale_torch_random():
    """Tensor randomness follows the global generator, including a reseed."""

    def story(wrap):
        fn = wrap(lambda x: x + torch.rand(3) * 2)
        return around(lambda: torch.manual_seed(5), fn, torch.zeros(3)), torch.rand(1)

    check_story(story)


def test_stale_clock():
    """The clock is read during each call, not once."""
    fn = fxx.compile(lambda x: (x + 1, time.perf_counter()))
    x = torch.ones(2)
    for _ in range(4):
        start = time.perf_counter()
        result, stamp = fn(x)
        assert start <= stamp <= time.perf_counter()
        assert_same(result, x + 1)


def test_stale_numpy_random():
    """np.random draws come from NumPy's own seeded stream."""

    def story(wrap):
        np.random.seed(3)
        fn = wrap(lambda x: (x * float(np.random.rand())).sin() + 1)
        return around(lambda: np.random.seed(4), fn, torch.ones(2), calls=thrice)

    check_story(story, captured=False)


def test_stale_counters():
    """Counters and logs are updated once per call and can be reset from outside."""

    def story(wrap):
        counts, history = collections.Counter(), []

        @wrap
        def fn(x):
            counts["calls"] += 1
            history.append(x.sum() * counts["calls"])
            return x.sin() * 2 + len(history)

        seen = around(counts.clear, fn, torch.ones(2), calls=thrice), history.copy()
        history.clear()
        return seen, thrice(fn, torch.ones(2)), dict(counts), history

    check_story(story, captured=False)


def test_stale_other_thread():
    """A call from another thread sees that thread's locals and grad mode."""

    def story(wrap):
        local, layer, x = threading.local(), nn.Linear(3, 2), torch.randn(3)
        fn = wrap(lambda x: layer(x) * local.gain)

        def work(gain, grad):
            local.gain = gain
            with torch.set_grad_enabled(grad):
                return thrice_cached(fn, x)

        first = work(2, True)
        with ThreadPoolExecutor(1) as pool:
            second = pool.submit(work, 7, False).result(timeout=60)
        return first, second, thrice_cached(fn, x)

    check_story(story)


def test_stale_functional_patched(monkeypatch):
    """A function patched in torch.nn.functional is used by a built-in layer."""

    def story(wrap):
        fn = wrap(nn.Sequential(nn.Linear(3, 3), nn.GELU()))
        with monkeypatch.context() as patch:

            def change():
                patch.setattr(nn.functional, "gelu", lambda x, approximate: x * 0.5)

            return around(change, fn, torch.randn(3))

    check_story(story)
