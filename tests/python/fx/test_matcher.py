"""A match is a part of the graph whose place one call could take."""

import pytest
import torch

import fxx
from fxx.passes.utils.matcher_utils import SubgraphMatcher
from fxx.passes.utils.matcher_with_name_node_map_utils import SubgraphMatcherWithNameNodeMap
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


def test_a_pattern_names_its_nodes():
    def pattern(x):
        inner = x.sin()
        return inner.relu(), {"inner": inner}

    module = fxx.symbolic_trace(lambda x: x.sin() + x.cos().sin().relu())
    (found,) = SubgraphMatcherWithNameNodeMap(fxx.symbolic_trace(pattern)).match(module.graph)
    assert {key: node.name for key, node in found.name_node_map.items()} == {"inner": "sin_1"}
    with pytest.raises(ValueError, match="dict of named nodes"):
        SubgraphMatcherWithNameNodeMap(module)
