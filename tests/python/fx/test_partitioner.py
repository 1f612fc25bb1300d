"""`CapabilityBasedPartitioner` and its parts, beside PyTorch's."""

import copy
import operator
import random

import pytest
import torch
from torch import nn
from torch.fx.passes.infra import partitioner as torch_partitioner
from torch.testing import assert_close

import fxx
from fxx.passes import operator_support
from fxx.passes.infra.partitioner import CapabilityBasedPartitioner, Partition
from fxx.passes.operator_support import OperatorSupport, OpSupports, create_op_support
from fxx.passes.shape_prop import ShapeProp
from fxx.passes.utils import fuser_utils
from helpers import Call


def supporting(*targets):
    return create_op_support(lambda _, node: node.target in targets)


def names(partitions):
    return sorted(sorted(node.name for node in each.nodes) for each in partitions)


def random_module(fx, seed, mutates):
    pick, graph = random.Random(seed), fx.Graph()
    values = [graph.call_function(torch.clone, (graph.placeholder("x"),))]
    for _ in range(25):
        a, b = pick.choice(values[-4:]), pick.choice(values)
        calls = [(torch.add, a, b), (torch.sub, a, b), (torch.sin, a), (torch.cos, a)]
        if mutates:
            calls += [(torch.relu_, b), (torch.rand_like, a), (torch.t, b), (torch.neg_, b)]
        function, *args = pick.choice(calls)
        values.append(graph.call_function(function, tuple(args)))
    graph.output(tuple(pick.sample(values, 8)))
    return fx.GraphModule({}, graph)


@pytest.mark.parametrize("connected", [False, True])
def test_random_graphs_with_writes_and_draws_give_the_same_results(connected):
    support = supporting(torch.add, torch.sin, torch.relu_, torch.t)
    for seed in range(60):
        module, x = random_module(fxx, seed, mutates=True), torch.randn(3, 3)
        chosen = supporting(torch.rand_like, torch.cos) if seed % 2 else support
        torch.manual_seed(seed)
        expected = module(x)
        CapabilityBasedPartitioner(
            module, chosen, True, skip_horizontal_fusion=connected
        ).partition_and_fuse()
        assert not any(chosen.is_node_supported({}, node) for node in module.graph.nodes)
        torch.manual_seed(seed)
        assert_close(module(x), expected, rtol=0, atol=0)


def test_no_more_partitions_than_pytorch_finds():
    support = supporting(torch.add, torch.sin, torch.sub)
    for seed in range(40):
        ours = CapabilityBasedPartitioner(random_module(fxx, seed, False), support, True)
        theirs = torch_partitioner.CapabilityBasedPartitioner(
            random_module(torch.fx, seed, False), support, True
        )
        assert 0 < len(ours.propose_partitions()) <= len(theirs.propose_partitions())


def forked(x):
    return x.sin().cos(), x.cos().sin()


def test_horizontal_fusion_can_be_skipped():
    module, support = fxx.symbolic_trace(forked), supporting("sin", "cos")
    assert len(CapabilityBasedPartitioner(module, support).propose_partitions()) == 1
    apart = CapabilityBasedPartitioner(module, support, skip_horizontal_fusion=True)
    assert names(apart.propose_partitions()) == [["cos", "sin"], ["cos_1", "sin_1"]]


def test_single_calls_and_calls_that_do_not_compute():
    module, support = fxx.symbolic_trace(lambda x: x.t().sin().exp()), supporting("t", "sin")

    def propose(**options):
        return names(CapabilityBasedPartitioner(module, support, **options).propose_partitions())

    assert propose() == [["sin", "t"]]
    assert propose(non_compute_ops=["t"]) == []
    assert propose(non_compute_ops=["t"], allowed_single_node_partition_ops=["sin"]) == propose()


def test_bookends_are_removed():
    module = fxx.symbolic_trace(lambda x: torch.t(torch.sin(torch.t(torch.cos(torch.t(x))))))
    support = supporting(torch.t, torch.sin, torch.cos)
    partitioner = CapabilityBasedPartitioner(module, support, non_compute_ops=["torch.t"])
    partitions = partitioner.propose_partitions()
    partitioner.remove_bookend_non_compute_ops(partitions)
    assert names(partitions) == [["cos", "sin", "t_1"]]


@pytest.mark.parametrize("supported", [torch.ops.aten.max.dim, operator.getitem])
def test_items_stay_with_their_call(supported):
    function, x = lambda x: sum(x.max(1)).sin(), torch.randn(3, 4)
    module = fxx.export.export(Call(function), (x,)).module()
    CapabilityBasedPartitioner(module, supporting(supported), True).partition_and_fuse()
    parts = [child for name, child in module.named_children() if name.startswith("fused")]
    assert [len(part.graph.nodes) for part in parts] == [5] * (supported is not operator.getitem)
    assert_close(module(x + 1), function(x + 1))


def test_no_call_leaves_its_grad_mode():
    def function(x):
        y = x.sin()
        with torch.no_grad():
            z = x.sin()
        return y, z, x.sin()

    module = fxx.symbolic_trace(function)
    CapabilityBasedPartitioner(module, supporting("sin"), True).partition_and_fuse()
    results = module(torch.ones(2, requires_grad=True))
    assert [each.requires_grad for each in results] == [True, False, True]


def test_layers_and_their_state_move_into_the_partition():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Tanh()), torch.randn(2, 3)
    layers = ["torch.nn.modules.linear.Linear", "torch.nn.modules.activation.ReLU"]
    support = OperatorSupport(dict.fromkeys(layers))
    module = CapabilityBasedPartitioner(fxx.symbolic_trace(model), support).partition_and_fuse("p")
    assert [node.target for node in module.graph.nodes if node.op == "call_module"] == ["p0", "2"]
    assert_close(copy.deepcopy(module)(x), model(x))


def test_support_by_dtype_and_by_name():
    module = fxx.symbolic_trace(lambda x: torch.sin(x) + torch.sin(x.double()))
    by_table = OperatorSupport({"torch.sin": ([[torch.float32]], {})})
    _, first, _, second, *_ = module.graph.nodes
    with pytest.raises(ValueError, match="ShapeProp"):
        by_table.is_node_supported({}, first)
    ShapeProp(module).propagate(torch.ones(2))
    by_dtype = OpSupports.decline_if_input_dtype(torch.float32)
    by_name = OpSupports.decline_if_node_in_names({second.name})
    for support, expected in [
        (by_table, [True, False]),
        (by_dtype, [False, True]),
        (operator_support.chain(by_dtype, by_name), [False, False]),
        (operator_support.any_chain(by_dtype, by_name), [True, True]),
    ]:
        assert [support.is_node_supported({}, node) for node in (first, second)] == expected


def test_a_partition_that_would_need_itself_changes_nothing():
    module = fxx.symbolic_trace(lambda x: x.sin().exp().cos())
    _, sin, exp, cos, _ = module.graph.nodes
    assert fuser_utils.validate_partition([sin, exp])
    assert not fuser_utils.validate_partition([sin, cos])
    before = str(module.graph)
    with pytest.raises(ValueError, match="between two of its nodes"):
        CapabilityBasedPartitioner(module, supporting()).fuse_partitions([Partition(0, [sin, cos])])
    assert str(module.graph) == before
