"""Asks Graphviz where boxes and arrows go. It is told sizes, and never a name."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Sequence
from typing import Any, NamedTuple

_POINTS = 72  # To an inch.


class GraphvizError(Exception):
    """It is missing, or has failed. The message says all that the user needs."""


_LARGE = 400  # Boxes, beyond which the best places and curves take too long to find.
_WIDEST_ROW = 16  # Of inputs or results. More go beside their readers, which spares long arrows.


class Diagram(NamedTuple):
    """Boxes go by their positions in `sizes`."""

    sizes: tuple[tuple[int, int], ...]
    arrows: tuple[tuple[int, int], ...]
    top: tuple[int, ...]
    bottom: tuple[int, ...]


def require() -> str:
    program = shutil.which("dot")
    if program is None:
        raise GraphvizError(
            "drawing a graph needs Graphviz, and its `dot` is not on the PATH. Install it with "
            "`apt install graphviz`, `dnf install graphviz` or `conda install graphviz`",
        )
    return program


def lay_out(diagrams: Sequence[Diagram]) -> list[dict[str, Any]]:
    """For each: its size, boxes as `[left, top, width, height]`, and arrows as Bézier points."""
    source = "".join(map(_source, diagrams))
    done = subprocess.run([require(), "-Tplain"], input=source, capture_output=True, text=True)
    if done.returncode != 0:
        cause = done.stderr.strip() or f"it ended with status {done.returncode}"
        raise GraphvizError(f"Graphviz could not lay out the graph: {cause}")
    answers = done.stdout.replace("\\\n", "").split("stop\n")[:-1]
    return [_parse(*pair) for pair in zip(answers, diagrams, strict=True)]


def _source(diagram: Diagram) -> str:
    lines = ['nodesep=0.22; ranksep=0.36; node [shape=box, fixedsize=true, label=""]']
    lines.append("edge [arrowhead=none, tailport=s, headport=n]")
    if len(diagram.sizes) > _LARGE:
        lines.append("nslimit=2; mclimit=0.2; splines=polyline")
    for box, (width, height) in enumerate(diagram.sizes):
        lines.append(f"{box} [width={width / _POINTS:.4f}, height={height / _POINTS:.4f}]")
    lines += [f"{tail} -> {head}" for tail, head in diagram.arrows]
    for rank, boxes in (("source", diagram.top), ("sink", diagram.bottom)):
        if 0 < len(boxes) <= _WIDEST_ROW:
            lines.append(f"{{rank={rank}; {'; '.join(map(str, boxes))}}}")
    return "digraph {\n" + "\n".join(lines) + "\n}\n"


def _parse(answer: str, diagram: Diagram) -> dict[str, Any]:
    """Graphviz measures in inches, and upwards."""
    head, *rows = (line.split() for line in answer.splitlines())
    width, height = (float(word) * _POINTS for word in head[2:4])

    def point(x: str, y: str) -> list[int]:
        return [round(float(x) * _POINTS), round(height - float(y) * _POINTS)]

    boxes, arrows = {}, []
    for kind, *words in rows:
        if kind == "node":
            (x, y), (w, h) = point(*words[1:3]), diagram.sizes[int(words[0])]
            boxes[int(words[0])] = [x - w // 2, y - h // 2, w, h]
        else:
            numbers = words[3 : 3 + 2 * int(words[2])]
            points = list(map(point, numbers[::2], numbers[1::2]))
            arrows.append({"tail": int(words[0]), "head": int(words[1]), "points": points})
    ordered = [boxes[box] for box in range(len(boxes))]
    return {"width": round(width), "height": round(height), "boxes": ordered, "arrows": arrows}
