"""A match is a part of the graph whose place one call could take."""

import pytest
import torch

import fxx
from fxx.passes.utils.matcher_utils import SubgraphMatcher
from helpers import assert_same


def pattern(x, other):
    hidden = x.exp()
    return hidden, hidden - other


def replacement(x, other):
    hidden = torch.exp(x)
    return hidden, torch.sub(hidden, other)


@pytest.mark.parametrize(
    ("other", "count"),
    [
        (lambda x, hidden: hidden.tanh(), 0),
        (lambda x, hidden: hidden.tanh().cos(), 0),
        (lambda x, hidden: torch.stack([x, hidden]).sum(0), 0),
        (lambda x, hidden: x.tanh().cos(), 1),
    ],
)
def test_no_input_of_a_match_is_computed_from_its_results(other, count):
    def model(x):
        hidden = x.exp()
        return hidden - other(x, hidden)

    gm, x = fxx.symbolic_trace(model), torch.randn(3)
    assert len(SubgraphMatcher(fxx.symbolic_trace(pattern).graph).match(gm.graph)) == count
    assert len(fxx.replace_pattern(gm, pattern, replacement)) == count
    gm.graph.lint()
    assert_same(gm(x), model(x))
