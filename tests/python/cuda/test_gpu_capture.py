"""Code that asks about the GPU or steers it, and graphs that write to its memory."""

import pytest
import torch
from torch.testing import assert_close

import fxx
from compile_helpers import cached_calls, outcome
from cuda_helpers import randn, replaying


@pytest.mark.parametrize(
    "question",
    [
        lambda x: torch.cuda.is_available() + torch.cuda.device_count(),
        lambda x: torch.cuda.current_device() + x.get_device() + x.device.index,
        lambda x: torch.cuda.get_device_capability(x.device) >= (8, 0),
        lambda x: torch.cuda.get_device_properties(x.device).multi_processor_count,
        lambda x: len(torch.cuda.get_device_name()),
        lambda x: torch.cuda.is_bf16_supported(),
        lambda x: torch.cuda.is_current_stream_capturing(),
        lambda x: torch.ones(4, device="cuda") + torch.tensor([1, 2, 3, 4]).cuda(),
        lambda x: torch.autocast("cuda", torch.bfloat16)(torch.mm)(x, x),
    ],
)
def test_questions_fit_one_graph(question):
    def asking(x):
        return x + question(x)

    compiled = fxx.compile(asking, fullgraph=True)
    for x in randn(3, 4, 4):
        assert_close(compiled(x), asking(x))
    assert cached_calls(compiled) == 2


@pytest.mark.parametrize("wrap", [fxx.compile, replaying])
def test_function_that_uses_a_second_stream(wrap):
    side = torch.cuda.Stream()

    def forked(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000)
            y = (x.sin() @ x).cumsum(0)
        z = (x.cos() @ x).cumsum(0)
        torch.cuda.current_stream().wait_stream(side)
        return y + z

    compiled = wrap(forked)
    inputs = list(randn(10, 4, 4))
    assert_close([compiled(x) for x in inputs], [forked(x) for x in inputs])
    assert cached_calls(compiled) > 0


@pytest.mark.parametrize("wrap", [fxx.compile, replaying])
def test_failed_graph_takes_back_its_writes_and_draws(wrap):
    def risky(state, x):
        state.add_(torch.rand_like(state))
        try:
            return torch.linalg.cholesky(x)
        except torch.linalg.LinAlgError:
            return x

    def story(fn):
        torch.manual_seed(0)
        state = torch.zeros(3, device="cuda")
        signs = [1] * 6 + [-1, 1]
        return [(outcome(fn, state, sign * torch.eye(2).cuda()), state.clone()) for sign in signs]

    compiled = wrap(risky)
    assert_close(story(compiled), story(risky))
    assert cached_calls(compiled) > 0


def test_write_by_index_costs_no_copy():
    """A bad index ends the process on a GPU, so there is nothing to take back."""

    def remember(cache, position, x):
        cache.index_copy_(0, position, x)
        return cache.index_select(0, position) + 1

    compiled = fxx.compile(remember, fullgraph=True)
    inputs = torch.zeros(1 << 12, 1 << 10).cuda(), torch.tensor([3]).cuda(), randn(1, 1 << 10)
    compiled(*inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_close(compiled(*inputs), inputs[2] + 1)
    assert torch.cuda.max_memory_allocated() - before < inputs[0].nbytes / 2
    assert cached_calls(compiled) == 1
