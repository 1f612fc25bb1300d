"""Runs passes that return a `PassResult`, in an order that meets their constraints."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

from torch import nn

from fxx.graph_module import GraphModule
from fxx.passes.infra.pass_base import PassResult
from fxx.passes.pass_manager import (
    Constraint,
    Pass,
    check_order,
    name_of,
    this_before_that_pass_constraint,
)

__all__ = ["PassManager", "pass_result_wrapper", "this_before_that_pass_constraint"]


def pass_result_wrapper(fn: Pass) -> Pass:
    """For a pass that returns a module, or edits one in place and returns None or a bool."""

    @functools.wraps(fn)
    def wrapped(gm: nn.Module) -> PassResult:
        result = fn(gm)
        if isinstance(result, PassResult):
            return result
        return PassResult(result if isinstance(result, nn.Module) else gm, result is not False)

    wrapped.__name__ = name_of(fn)
    return wrapped


class PassManager:
    """Repeats the passes up to `steps` times, until none of them changes the module."""

    def __init__(
        self,
        passes: list[Pass] | None = None,
        constraints: list[Constraint] | None = None,
        steps: int | None = None,
        run_checks_after_each_pass: bool = False,
        suppress_check_failures: bool = False,
    ) -> None:
        self.passes, self.constraints = passes or [], constraints or []
        self.steps = steps or 1
        self.run_checks_after_each_pass = run_checks_after_each_pass
        self.suppress_check_failures = suppress_check_failures
        self._checks: list[Callable[[nn.Module], object]] = []

    def add_pass(self, _pass: Pass) -> None:
        self.passes.append(_pass)

    def add_constraint(self, constraint: Constraint) -> None:
        self.constraints.append(constraint)

    def add_checks(self, check: Callable[[nn.Module], object]) -> None:
        if len(inspect.signature(check).parameters) != 1:
            raise TypeError("a check must take one argument, the module")
        self._checks.append(check)

    def check(self, module: nn.Module) -> None:
        for check in self._checks:
            check(module)

    def validate_constraints(self) -> None:
        check_order(self.passes, self.constraints)

    def solve_constraints(self) -> None:
        """Reorder the passes as little as the constraints need."""
        waiting, ordered = list(self.passes), []
        while waiting:
            ready = (
                p
                for p in waiting
                if all(allows(p, q) for q in waiting if q is not p for allows in self.constraints)
            )
            if (first := next(ready, None)) is None:
                raise RuntimeError(
                    f"Circular dependency detected within the following passes: {waiting}"
                )
            waiting.remove(first)
            ordered.append(first)
        self.passes = ordered

    def __call__(self, module: nn.Module) -> PassResult:
        self.solve_constraints()
        self.check(module)
        ever_modified = False
        for _ in range(self.steps):
            modified = False
            for index in range(len(self.passes)):
                module, changed = self._run(index, module)
                modified |= changed
            ever_modified |= modified
            if not modified:
                break
        return PassResult(module, ever_modified)

    def _run(self, index: int, module: nn.Module) -> PassResult:
        *earlier, name = map(name_of, self.passes[: index + 1])
        try:
            result = self.passes[index](module)
            if not hasattr(result, "graph_module"):
                raise TypeError(
                    f"{name} must return a PassResult; wrap it with pass_result_wrapper"
                )
            if isinstance(result.graph_module, GraphModule):
                result.graph_module.recompile()
            if self.run_checks_after_each_pass:
                self.check(result.graph_module)
        except Exception as error:
            raise RuntimeError(
                f"An error occurred when running the '{name}' pass, after the passes {earlier}"
            ) from error
        return PassResult(result.graph_module, bool(result.modified))
