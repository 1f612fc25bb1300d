"""Editing graphs: beside torch.fx, and when it is done wrongly."""

import copy
import gc
import operator
import random
import weakref

import pytest
import torch
import torch.fx

import fxx
from fx_helpers import repickled, rows
from helpers import is_torch_before

FUNCTIONS = [operator.add, operator.getitem, torch.cat, torch.ops.aten.add.Tensor, getattr, abs]
NAMES = [None] * 6 + ["a", "a_3", "a_0", "sum", "if", "two words", "0", "CamelCase", "x_1"]


def random_argument(rng, nodes, depth=0):
    items = lambda: [random_argument(rng, nodes, depth + 1) for _ in range(rng.randrange(3))]  # noqa: E731
    pick = rng.randrange(8 if depth < 2 else 4)
    if pick < 3 and nodes:
        return rng.choice(nodes)
    if pick < 4:
        return rng.choice(
            [1, -2.5, 1e20, None, "text", torch.float16, torch.device("cpu"), ..., True]
        )
    if pick == 7:
        return slice(random_argument(rng, nodes, 2), None, 2)
    return [items, lambda: tuple(items()), lambda: dict(zip("pq", items(), strict=False))][
        pick - 4
    ]()


def random_edit(rng, graph):
    """Makes the same edit in two graphs that are alike, given generators in the same state."""
    nodes = list(graph.nodes)
    index = rng.randrange(len(nodes))
    node, earlier = nodes[index], nodes[:index]
    argument = lambda: random_argument(rng, earlier)  # noqa: E731
    edit = rng.randrange(12)
    if edit < 4:
        op, target = rng.choice(
            [("call_function", f) for f in FUNCTIONS]
            + [("call_method", "__neg__"), ("call_method", "mT")]
        )
        with (
            graph.inserting_before(node)
            if edit < 2 or node.op == "output"
            else graph.inserting_after(node)
        ):
            for _ in range(rng.randrange(1, 3)):
                graph.create_node(
                    op,
                    target,
                    (argument(), argument()),
                    {"k": argument()} if edit == 0 else {},
                    rng.choice(NAMES),
                )
    elif not node.op.startswith("call"):
        if node.op == "output":
            node.args = (argument(),)
    elif edit == 4 and not node.users:
        graph.erase_node(node)
    elif edit == 5 and earlier:
        return [
            user.name
            for user in node.replace_all_uses_with(
                rng.choice(earlier), lambda _: rng.random() < 0.7
            )
        ]
    elif edit == 6:
        node.update_arg(rng.randrange(2), argument())
    elif edit == 7:
        node.update_kwarg(rng.choice("jk"), argument())
    elif edit == 8 and node.all_input_nodes:
        node.replace_input_with(rng.choice(node.all_input_nodes), rng.choice(earlier))
    elif edit == 9 and node.prev not in node.all_input_nodes and earlier:
        node.prev.prepend(node)
    elif edit == 10:
        with graph.inserting_after(node):
            graph.node_copy(node)
    elif edit == 11 and rng.random() < 0.2:
        return graph.eliminate_dead_code(lambda n: not n.op.startswith("call"))
    return None


def everything(graph):
    graph.lint()
    links = [
        (str(list(n.users)), str(n.all_input_nodes), n.prev.name, n.next.name) for n in graph.nodes
    ]
    return rows(graph), links, str(graph), len(graph.nodes), str(sorted(set(graph.nodes)))


@pytest.mark.parametrize("seed", range(25))
def test_random_edits_act_as_in_torch_fx(seed):
    graphs, generators = [fxx.Graph(), torch.fx.Graph()], [random.Random(seed) for _ in "ab"]
    for graph in graphs:
        graph.output((graph.placeholder("x"), graph.placeholder("input", int, 3)))
    for step in range(80):
        ours, theirs = map(random_edit, generators, graphs)
        if is_torch_before("2.13"):  # It numbers a repeated name in another way.
            for mine, other in zip(*(graph.nodes for graph in graphs), strict=True):
                other.name = mine.name
        assert ours == theirs
        assert everything(graphs[0]) == everything(graphs[1])
        if step % 30 == 29:
            graphs = [copy.deepcopy(graph) for graph in graphs]
    assert rows(repickled(graphs[0])) == rows(graphs[1])
    found = [str(graph.find_nodes(op="call_function", target=operator.add)) for graph in graphs]
    assert found[0] == found[1]


@pytest.fixture
def graph():
    return fxx.symbolic_trace(lambda x: torch.cat([x.sin(), x.cos()])).graph


def test_misuse_raises_and_changes_nothing(graph):
    x, sin, cos, cat, _ = graph.nodes
    foreign, erased = fxx.Graph().placeholder("y"), graph.call_method("tan", (x,))
    graph.erase_node(erased)
    cycle = []
    cycle.append(cycle)
    before = str(graph)
    for action, error, match in [
        (lambda: graph.erase_node(sin), RuntimeError, "still had 1 users"),
        (lambda: graph.erase_node(foreign), RuntimeError, "does not belong"),
        (lambda: graph.call_function(abs, (foreign,)), RuntimeError, "does not belong"),
        (lambda: graph.inserting_before(foreign), RuntimeError, "does not belong"),
        (lambda: sin.replace_all_uses_with(erased), RuntimeError, "has been erased"),
        (lambda: sin.append(erased), RuntimeError, "has been erased"),
        (lambda: erased.update_arg(0, x), RuntimeError, "has been erased"),
        (lambda: sin.update_arg(0, x.prev), RuntimeError, "root"),
        (lambda: sin.update_arg(3, x), IndexError, "range"),
        (lambda: sin.update_arg(0, cycle), RecursionError, "arguments"),
        (lambda: sin.update_arg(0, fxx.Proxy(x)), TypeError, "give its .node"),
        (lambda: cat.args[0].append(x), TypeError, "does not support mutation"),
        (lambda: cos.kwargs.update(a=1), TypeError, "does not support mutation"),
        (lambda: graph.call_function("abs"), ValueError, "Callable is expected"),
        (lambda: graph.create_node("call", abs), ValueError, "unknown opcode"),
        (lambda: graph.call_function(abs, x), TypeError, "must be a tuple"),
        (lambda: graph.erase_node("sin"), TypeError, "expected a fxx.node.Node"),
        (lambda: fxx.Node.__new__(fxx.Node).name, TypeError, "made by a Graph"),
        (lambda: fxx.Proxy.__new__(fxx.Proxy) + 1, ValueError, "no node"),
    ]:
        with pytest.raises(error, match=match):
            action()
        assert str(graph) == before
    with pytest.warns(UserWarning, match="already erased"):
        graph.erase_node(erased)


@pytest.mark.parametrize(
    ("damage", "match"),
    [
        (lambda sin, cat: cat.append(sin), "used before it has been defined"),
        (lambda sin, cat: setattr(sin, "name", "cat"), "redefined name cat"),
        (lambda sin, cat: setattr(sin, "op", "call_function"), "must be a Callable"),
        (lambda sin, cat: setattr(sin, "op", "call_module"), "nonexistent attribute"),
    ],
)
def test_lint(graph, damage, match):
    _, sin, _, cat, _ = graph.nodes
    damage(sin, cat)
    with pytest.raises((RuntimeError, ValueError), match=match):
        graph.lint()


def test_graph_that_is_out_of_order_does_not_compile(graph):
    _, sin, _, cat, _ = graph.nodes
    cat.append(sin)
    with pytest.raises(RuntimeError, match="used before it has been defined"):
        fxx.GraphModule({}, graph)


def test_erasing_and_adding_while_iterating(graph):
    seen = []
    for node in graph.nodes:
        seen.append(node.name)
        if node.name == "sin":
            with graph.inserting_after(node.next):
                tan = graph.call_method("tan", node.args)
            for old in (node.next, node):
                old.replace_all_uses_with(tan)
                graph.erase_node(old)
    assert seen == ["x", "sin", "tan", "cat", "output"]


def test_nodes_outlive_their_module_and_cycles_are_collected():
    gm = fxx.symbolic_trace(lambda x: -x)
    node = gm.graph.output_node()
    node.meta["self"] = node.tag = fxx.Proxy(node)
    references = weakref.ref(gm), weakref.ref(gm.graph), weakref.ref(type(gm))
    del gm
    gc.collect()
    assert node.args[0].format_node().startswith("%neg")
    del node
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_copy_of_a_node_is_in_the_copy_of_its_graph(graph):
    node = graph.output_node().prev
    node.meta["note"] = 1
    graph_copy, node_copy = copy.deepcopy((graph, node))
    assert (node_copy is graph_copy.output_node().prev, node_copy.meta) == (True, {"note": 1})
    assert node_copy.meta is not node.meta


def test_table(graph, capsys):
    graph.print_tabular()
    head, rule, first, *_ = capsys.readouterr().out.splitlines()
    assert (head.split(), set(rule)) == (["opcode", "name", "target", "args", "kwargs"], {"-", " "})
    assert first.split() == ["placeholder", "x", "x", "()", "{}"]


def test_long_chain_needs_no_recursion():
    graph = fxx.Graph()
    node = graph.placeholder("x")
    for _ in range(70_000):
        node = graph.call_function(operator.add, (node, 1))
    graph.output(node)
    assert fxx.GraphModule({}, copy.deepcopy(graph))(0) == 70_000
