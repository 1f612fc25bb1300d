"""Code that steers the GPU, and graphs that write to its memory."""

import torch
from torch.testing import assert_close

import fxx
from compile_helpers import cached_calls, outcome
from cuda_helpers import randn


def test_function_that_uses_a_second_stream():
    side = torch.cuda.Stream()

    def forked(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000)
            y = (x.sin() @ x).cumsum(0)
        z = (x.cos() @ x).cumsum(0)
        torch.cuda.current_stream().wait_stream(side)
        return y + z

    compiled = fxx.compile(forked)
    inputs = list(randn(10, 4, 4))
    assert_close([compiled(x) for x in inputs], [forked(x) for x in inputs])
    assert cached_calls(compiled) > 0


def test_failed_graph_takes_back_its_writes_and_draws():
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

    compiled = fxx.compile(risky)
    assert_close(story(compiled), story(risky))
    assert cached_calls(compiled) > 0
