"""The steps of an outline as boxes within boxes, with the arrows of each level."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from fxx._viewer.outline import Call, Outline, Step

_MOST_READERS = 6


@dataclass(eq=False)
class Box:
    kind: Literal["group", "input", "operator", "output", "entry", "exit"]
    """Entries and exits are where a value crosses the border of a group."""
    label: str = ""
    parent: Box | None = None
    call: Call | None = None
    """That of a group, or of a module that has only this operator."""
    steps: list[Step] = field(default_factory=list)
    children: list[Box] = field(default_factory=list)
    arrows: dict[tuple[Box, Box], None] = field(default_factory=dict)
    """Between children."""
    also_reads: list[Box] = field(default_factory=list)
    """Siblings whose arrows to this box are not drawn."""

    def add(self, child: Box) -> Box:
        child.parent = self
        self.children.append(child)
        return child

    def walk(self) -> Iterator[Box]:
        yield self
        for child in self.children:
            yield from child.walk()


def hierarchy(outline: Outline) -> Box:
    """State is left out, since it would double the boxes and say little."""
    steps = [step for step in outline.steps if step.kind != "state"]
    root = Box("group", outline.type, steps=steps)
    sizes = Counter(call for step in steps for call in step.calls)
    groups: dict[tuple[Box, Call], Box] = {}
    ports: dict[tuple[Box, Step], Box] = {}
    chains: dict[Step, list[Box]] = {}

    def port(group: Box, kind: Literal["entry", "exit"], value: Step) -> Box:
        if (group, value) not in ports:
            ports[group, value] = group.add(Box(kind, chains[value][-1].label, steps=[value]))
        return ports[group, value]

    for step in outline.steps:
        if step.kind == "state":
            continue
        calls, chain = list(step.calls), [root]
        sole = calls.pop() if calls and calls[-1].type and sizes[calls[-1]] == 1 else None
        for call in calls:
            if (chain[-1], call) not in groups:
                groups[chain[-1], call] = chain[-1].add(Box("group", call.label, call=call))
            chain.append(groups[chain[-1], call])
            chain[-1].steps.append(step)
        label = sole.label if sole else step.operator or step.name
        chain.append(chain[-1].add(Box(step.kind, label, call=sole, steps=[step])))
        chains[step] = chain

        for value in filter(chains.__contains__, step.inputs):
            origin = chains[value]
            shared = sum(a is b for a, b in zip(origin, chain, strict=False))
            chain[shared - 1].arrows[origin[shared], chain[shared]] = None
            for group, inner in pairwise(origin[shared:]):
                group.arrows[inner, port(group, "exit", value)] = None
            for group, inner in pairwise(chain[shared:]):
                group.arrows[port(group, "entry", value), inner] = None
    return root


def thin_out(group: Box) -> None:
    """A mask that every layer reads would bury the graph. Only its first arrow stays."""
    readers = defaultdict(list)
    for tail, head in group.arrows:
        readers[tail].append(head)
    for tail, heads in readers.items():
        for head in heads[1:] if len(heads) > _MOST_READERS else ():
            if head.kind != "exit":
                del group.arrows[tail, head]
                head.also_reads.append(tail)
