"""Runs functions from a module to a module, one after another."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Collection
from typing import Any, Self

__all__ = [
    "PassManager",
    "inplace_wrapper",
    "loop_pass",
    "these_before_those_pass_constraint",
    "this_before_that_pass_constraint",
]

Pass = Callable[[Any], Any]
Constraint = Callable[[Pass, Pass], bool]
"""Whether the first pass may come before the second."""


def name_of(fn: Pass) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def inplace_wrapper(fn: Pass) -> Pass:
    """For a pass that edits the module and does not return it."""

    @functools.wraps(fn)
    def wrapped(gm: Any) -> Any:
        fn(gm)
        return gm

    return wrapped


def loop_pass(
    base_pass: Pass, n_iter: int | None = None, predicate: Callable[[Any], bool] | None = None
) -> Pass:
    """Repeat a pass `n_iter` times, or as long as `predicate` holds for the module."""
    if (n_iter is None) == (predicate is None):
        raise ValueError("give either n_iter or predicate")

    @functools.wraps(base_pass)
    def looped(source: Any) -> Any:
        for _ in itertools.count() if n_iter is None else range(n_iter):
            if predicate is not None and not predicate(source):
                break
            source = base_pass(source)
        return source

    return looped


def this_before_that_pass_constraint(this: Pass, that: Pass) -> Constraint:
    return lambda first, second: (first, second) != (that, this)


def these_before_those_pass_constraint(these: Pass, those: Pass) -> Constraint:
    """It also holds for wrappers of the two, such as those of `loop_pass`."""
    return lambda first, second: (inspect.unwrap(first), inspect.unwrap(second)) != (those, these)


def check_order(passes: list[Pass], constraints: list[Constraint]) -> None:
    for first, second in itertools.combinations(passes, 2):
        if not all(allows(first, second) for allows in constraints):
            raise RuntimeError(
                f"pass schedule constraint violated: {name_of(second)} "
                f"must come before {name_of(first)}"
            )


class PassManager:
    """It checks the order of the passes, and does not change it."""

    def __init__(
        self, passes: list[Pass] | None = None, constraints: list[Constraint] | None = None
    ) -> None:
        self.passes, self.constraints = passes or [], constraints or []

    @classmethod
    def build_from_passlist(cls, passes: list[Pass]) -> Self:
        return cls(passes)

    def add_pass(self, _pass: Pass) -> None:
        self.passes.append(_pass)

    def add_constraint(self, constraint: Constraint) -> None:
        self.constraints.append(constraint)

    def remove_pass(self, _passes: Collection[str]) -> None:
        """Remove the passes with these names."""
        self.passes = [p for p in self.passes if name_of(p) not in _passes]

    def replace_pass(self, _target: Pass, _replacement: Pass) -> None:
        self.passes = [_replacement if name_of(p) == name_of(_target) else p for p in self.passes]

    def validate(self) -> None:
        check_order(self.passes, self.constraints)

    def __call__(self, source: Any) -> Any:
        self.validate()
        return functools.reduce(lambda module, run: run(module), self.passes, source)
