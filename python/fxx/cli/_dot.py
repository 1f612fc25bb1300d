"""The whole graph in DOT, with a cluster for each call of a module."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fxx._viewer.hierarchy import Box, hierarchy
from fxx._viewer.outline import Outline
from fxx._viewer.text import printable

# Graphviz reads escapes and HTML entities inside quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": "\\n"})


def dot_source(outline: Outline) -> str:
    """Names from the model appear only inside quoted labels."""
    ids = {step: f"n{i}" for i, step in enumerate(outline.steps) if step.kind != "state"}
    clusters = itertools.count()

    def statements(group: Box) -> Iterator[str]:
        yield f"label={_label(group)}"
        for box in group.children:
            if box.kind == "group":
                yield f"subgraph cluster_{next(clusters)} {{"
                yield from (f"  {line}" for line in statements(box))
                yield "}"
            elif box.kind not in ("entry", "exit"):
                yield f"{ids[box.steps[0]]} [label={_label(box, box.steps[0].shape)}]"

    lines = ["labelloc=t", "node [shape=box, style=rounded]", *statements(hierarchy(outline))]
    lines += [f"{ids[v]} -> {name}" for step, name in ids.items() for v in step.inputs if v in ids]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _label(box: Box, shape: str = "") -> str:
    title = f"{box.label}: {box.call.type}" if box.call and box.call.type else box.label
    text = f"{title}\n{shape}" if shape else title
    return f'"{printable(text).translate(_ESCAPES)}"'
