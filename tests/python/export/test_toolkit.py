"""Tags and sources of nodes, moving programs, suggested fixes, draft reports and adapters."""

import re

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx
from export_helpers import reloaded, saved
from fxx.export import Dim, ExportError, FlatArgsAdapter, InputError, draft_export, export
from fxx.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes
from fxx.export.passes import move_to_device_pass
from helpers import Call


def calls(graph):
    return [node for node in graph.nodes if node.op == "call_function"]


def tags(graph):
    return [node.meta.get("custom") for node in calls(graph)]


def staged(x):
    with fxx.traceback.annotate({"stage": 1}):
        y = x.sin()
        with fxx.traceback.annotate({"fast": True}):
            y = y.cos()
    return y.exp()


STAGES = [{"stage": 1}, {"stage": 1, "fast": True}, None]


@pytest.mark.parametrize(
    "step",
    [
        lambda program: program,
        lambda program: program.run_decompositions(),
        reloaded,
        lambda program: torch.export.load(saved(program)),
        lambda program: fxx.from_torch(fxx.to_torch(program)),
        lambda program: program.module(),
    ],
)
def test_tags_survive(step):
    found = tags(step(export(Call(staged), (torch.ones(2),))).graph)
    assert [each or None for each in found] == STAGES


def test_tags_of_a_pass_reach_decompositions_and_files():
    program = export(nn.SiLU(), (torch.ones(2),))
    calls(program.graph)[0].meta["custom"] = {"stage": 2}
    found = tags(reloaded(program.run_decompositions()).graph)
    assert len(found) > 1
    assert all(each == {"stage": 2} for each in found)


def test_a_tag_that_no_file_can_hold(tmp_path):
    program = export(nn.Tanh(), (torch.ones(2),))
    calls(program.graph)[0].meta["custom"] = {"stage": object()}
    with pytest.raises(ValueError, match="JSON"):
        fxx.export.save(program, tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_tracing_and_transformers_keep_tags():
    with fxx.traceback.preserve_node_meta():
        traced = fxx.symbolic_trace(staged)
        rebuilt = fxx.Transformer(traced).transform()
    for module in (traced, rebuilt):
        assert [n.meta.get("custom") for n in module.graph.nodes if n.op == "call_method"] == STAGES


def test_sources_of_nodes():
    model = nn.Sequential(nn.Linear(2, 2), Call(torch.tanh))
    program = export(model, (torch.ones(3, 2),)).run_decompositions()
    for each in (program, reloaded(program)):
        *linear, tanh = (node.meta for node in calls(each.graph))
        assert len(linear) > 1
        assert {meta["from_node"][0].name for meta in linear} == {"linear"}
        assert {meta["source_fn_stack"][-1][1] for meta in linear} == {nn.Linear}
        assert tanh["source_fn_stack"][-1][1].__name__ == "tanh"
        assert tanh["torch_fn"][1].endswith(".tanh")


class WithFactories(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.shift = torch.ones(2)

    def forward(self, x):
        y = self.second(self.first(x)) + self.shift + torch.arange(2) + torch.tensor([1.0, 2])
        return torch.cond(y.sum() > 0, lambda: y + torch.ones(2, device="cpu"), lambda: y * 2)


@pytest.mark.parametrize("location", ["meta", {"cpu": "meta"}])
def test_moving_a_program(location):
    model = WithFactories()
    program = move_to_device_pass(export(model, (torch.ones(2),)), location)
    state = program.state_dict
    assert all(each.is_meta for each in (*state.values(), *program.constants.values()))
    assert state["first.weight"] is state["second.weight"]
    assert not model.first.weight.is_meta
    assert "cpu" not in re.sub("#.*", "", str(program))
    with pytest.raises(InputError):
        program.module()(torch.ones(2))


def test_a_moved_program_runs():
    program = export(Call(lambda x: x + torch.arange(2) + torch.tensor([1.0, 2])), (torch.ones(2),))
    assert move_to_device_pass(program, "meta").module()(torch.ones(2, device="meta")).is_meta


def picky(x, y):
    return x + torch.ones(3), y * 2 if y.shape[0] < 9 else y


def test_suggested_fixes_lead_to_an_export():
    shapes, example = (({0: Dim("a")}, {0: Dim("b", max=99)}),), (torch.ones(3), torch.ones(4))
    with pytest.raises(ExportError, match="Suggested fixes") as caught:
        export(Call(picky), example, dynamic_shapes=shapes)
    shapes = refine_dynamic_shapes_from_suggested_fixes(str(caught.value), shapes)
    module = export(Call(picky), example, dynamic_shapes=shapes).module()
    others = torch.randn(3), torch.randn(8)
    assert_close(module(*others), picky(*others))
    with pytest.raises(ValueError, match="suggests no fixes"):
        refine_dynamic_shapes_from_suggested_fixes("another error", shapes)


def test_the_report_of_a_draft():
    def function(x):
        return x + torch.ones(3) if x.sum() > 0 else x

    shapes = (({0: Dim("a")},),)
    report = draft_export(Call(function), (torch.ones(3),), dynamic_shapes=shapes)._report
    kinds = [each.failure_type.name for each in report.failures]
    assert kinds == ["DATA_DEPENDENT_ERROR", "GUARD_ADDED"]
    assert not report.successful()
    assert "if x.sum() > 0" in str(report)
    assert draft_export(nn.Tanh(), (torch.ones(3),))._report.successful()


def test_an_adapter_gets_the_call_and_names_its_leaves():
    class Swapping(FlatArgsAdapter):
        def adapt(self, target_spec, input_spec, input_args, metadata=None, obj=None):
            return [obj[0]["left"] * metadata["scale"], obj[0]["right"]]

        def get_flat_arg_paths(self):
            return ["left", "right"]

    x, y = torch.randn(2, 3)
    module = fxx.export.unflatten(export(Call(torch.sub), (x, y)), Swapping())
    module.meta["scale"] = 2
    assert_close(module(x, y), x - y)
    assert not module.adapted
    assert_close(module({"right": y, "left": x}), 2 * x - y)
    assert module.adapted
    with pytest.raises(InputError, match="from left, right"):
        module({"right": y, "left": x.double()})
