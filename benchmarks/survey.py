"""Exports, lowers and compiles many architectures, beside PyTorch. See docs/coverage.md."""

from __future__ import annotations

import argparse
import copy
import importlib
import json
import os
import pickle
import signal
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import architectures
import fxx
from zoo import Case

T = TypeVar("T")

SECONDS = 300
EXAMPLE = (2, 16)
OTHER_SIZES = [(3, 24), (5, 12)]
# A dynamic program may reject these, but not get them wrong.
AWKWARD_SIZES = [(1, 21), (2, 7), (1, 1)]
TOLERANCE = 1e-4
# Lowering folds batch norms and sums in another order.
LOWERED_TOLERANCE = 1e-3

# With `breaks` it is right in several graphs. A `narrow` program rejects some ordinary sizes.
KINDS = ["right", "breaks", "narrow", "refused", "failed", "wrong"]


class Outcome(NamedTuple):
    """`kind` is one of `KINDS`."""

    kind: str
    detail: str = ""


class Wrong(Exception):
    """A result differs from eager's."""


@dataclass(frozen=True)
class Trial:
    """Inputs by their sizes and seed, and what eager makes of them."""

    sizes: tuple[int, int]
    seed: int
    expected: Any = None

    def run(self, case: Case, module: Callable[..., Any]) -> list[Any]:
        torch.manual_seed(self.seed)  # Some models draw numbers in eval mode too.
        args, kwargs = case.inputs(*self.sizes)
        return leaves(module(*args, **kwargs))

    def check(self, case: Case, module: Callable[..., Any], tolerance: float = TOLERANCE) -> None:
        if difference := compare(self.run(case, module), self.expected, tolerance):
            raise Wrong(f"at {self.sizes}: {difference}")


def leaves(tree: Any) -> list[Any]:
    """The tensors and numbers, also of plain objects such as caches."""
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, (Tensor, int, float)):
            found.append(leaf)
        elif hasattr(leaf, "__dict__") and not callable(leaf):
            found += leaves(sorted(vars(leaf).items()))
    return found


def compare(actual: list[Any], expected: list[Any], tolerance: float) -> str:
    """The first difference. The tolerance is relative to the mean magnitude of each result."""
    if len(actual) != len(expected):
        return f"{len(actual)} results in place of {len(expected)}"
    for number, (left, right) in enumerate(zip(actual, expected, strict=True)):
        bounds = {"rtol": 0.0, "atol": 0.0}
        if isinstance(right, Tensor) and right.is_floating_point():
            ordinary = right[right.abs() < 1e30]  # Not the fill of a mask.
            scale = float(ordinary.abs().mean().nan_to_num())
            bounds = {"rtol": tolerance, "atol": tolerance * scale}
        try:
            assert_close(left, right, **bounds)
        except (AssertionError, TypeError) as error:
            return f"result {number}: {' '.join(str(error).split())}"
    return ""


@dataclass(frozen=True)
class Trials:
    """In the order that eager ran them, since a model may change itself for good at some size."""

    example: Trial
    same_sizes: Trial
    other_sizes: list[Trial]
    same_sizes_again: Trial
    awkward_sizes: list[Trial]


def eager_trials(case: Case) -> Trials:
    def trial(sizes: tuple[int, int], seed: int) -> Trial:
        return Trial(sizes, seed, Trial(sizes, seed).run(case, case.module))

    def possible(sizes: list[tuple[int, int]]) -> Iterator[Trial]:
        for each in sizes:
            try:
                yield trial(each, 4)
            except (RuntimeError, ValueError, IndexError):
                continue

    example, other = trial(EXAMPLE, 1), trial(EXAMPLE, 2)
    assert not compare(trial(EXAMPLE, 2).expected, other.expected, 0), "eager does not repeat"
    assert compare(example.expected, other.expected, 0.05), "the results ignore the inputs"
    others = [trial(sizes, 3) for sizes in OTHER_SIZES]
    return Trials(example, other, others, trial(EXAMPLE, 5), list(possible(AWKWARD_SIZES)))


def dynamic_shapes(case: Case, dim: Any) -> Any:
    """The inputs of a case are all positional or all named."""
    shapes = tree_map_only(str, lambda _: dim, case.dynamic)
    return tuple(shapes.values()) if 0 in shapes else shapes


def exported(tool: Any, case: Case, trials: Trials, *, dynamic: bool) -> Any:
    torch.manual_seed(trials.example.seed)
    args, kwargs = case.inputs(*EXAMPLE)
    shapes = dynamic_shapes(case, tool.Dim.AUTO) if dynamic else None
    program = tool.export(case.module, args, kwargs, dynamic_shapes=shapes)
    assert any(node.op == "call_function" for node in program.graph.nodes)
    return program


def check_export(
    tool: Any, case: Case, trials: Trials, *, dynamic: bool = False, lower: bool = False
) -> Outcome:
    program = exported(tool, case, trials, dynamic=dynamic)
    module = fxx.lower(program) if lower else program.module()
    check = partial(Trial.check, case=case, module=module)
    check = partial(check, tolerance=LOWERED_TOLERANCE) if lower else check
    check(trials.example)
    check(trials.same_sizes)
    outcome = Outcome("right")
    for trial in [*trials.other_sizes, *trials.awkward_sizes] if dynamic else ():
        try:
            check(trial)
        except Wrong:
            raise
        except Exception as error:
            if tool is fxx.export and not is_failed_check(error):
                raise
            if trial.sizes in OTHER_SIZES:
                outcome = Outcome("narrow", str(error))
    return outcome


def is_failed_check(error: Exception) -> bool:
    return isinstance(error, fxx.export.InputError) or "assertion failed" in str(error)


def check_fxx_compile(case: Case, trials: Trials) -> Outcome:
    def run(compiled: Any) -> None:
        explain = fxx.explain(compiled)
        reports = []

        def call(*args: Any, **kwargs: Any) -> Any:
            reports.append(explain(*args, **kwargs))
            return reports[-1].result

        # A model may fill a cache in its first call, and need a second capture.
        for trial in (trials.example, trials.example, trials.same_sizes):
            trial.check(case, call)
        assert reports[-1].op_count > 0, "no graph was captured"
        for _ in range(2):
            trials.same_sizes.check(case, call)
        assert reports[-1].cached_calls > reports[-2].cached_calls, "no graph was used"
        assert any(" steps on " in plan for plan in reports[-1].plans), "no kernel was used"
        for trial in [*trials.other_sizes, trials.same_sizes_again, *trials.awkward_sizes]:
            trial.check(case, compiled)

    try:
        run(fxx.compile(copy.deepcopy(case.module), fullgraph=True))
    except fxx.compiler.CompileError as error:
        run(fxx.compile(case.module))
        return Outcome("breaks", str(error))
    return Outcome("right")


def check_torch_compile(case: Case, trials: Trials) -> Outcome:
    compiled = torch.compile(case.module, backend="eager", fullgraph=True)
    trials.example.check(case, compiled)
    trials.same_sizes.check(case, compiled)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0, "no graph was captured"
    return Outcome("right")


Check = Callable[[Case, Trials], Outcome]
OURS: dict[str, Check] = {
    "export": partial(check_export, fxx.export),
    "dynamic": partial(check_export, fxx.export, dynamic=True),
    "lower": partial(check_export, fxx.export, lower=True),
    "lower dynamic": partial(check_export, fxx.export, dynamic=True, lower=True),
    "compile": check_fxx_compile,
}
PEERS: dict[str, Check] = {
    "torch export": partial(check_export, torch.export),
    "torch dynamic": partial(check_export, torch.export, dynamic=True),
    "torch compile": check_torch_compile,
}


def is_refusal(error: Exception) -> bool:
    """Whether fxx gave the cause and the place, as opposed to tripping over something."""
    clear = (fxx.export.ExportError, fxx.export.InputError, fxx.compiler.CompileError)
    return isinstance(error, clear)


@torch.no_grad()
def outcome_of(name: str, case: Case, trials: Trials) -> Outcome:
    try:
        return (OURS | PEERS)[name](case, trials)
    except Wrong as error:
        return Outcome("wrong", str(error))
    except Exception as error:
        if name in PEERS or is_refusal(error):
            return Outcome("refused", f"{type(error).__name__}: {error}")
        return Outcome("failed", "".join(traceback.format_exception(error, limit=-3)))


def isolated(work: Callable[[], T], seconds: int = SECONDS) -> T:
    """Run `work` in a fork, which keeps its crashes and its changes to the model to itself."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(seconds)
            with os.fdopen(writer, "wb") as pipe:
                pickle.dump(work(), pipe)
            os._exit(0)
        except BaseException:
            traceback.print_exc(limit=-3)
        finally:
            os._exit(1)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        result = pipe.read()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        raise ChildProcessError(signal.strsignal(-status) if status < 0 else "it raised")
    return pickle.loads(result)


def outcomes_of(model: str, checks: list[str]) -> dict[str, Outcome]:
    case = architectures.build(model)
    with torch.no_grad():
        trials = isolated(partial(eager_trials, case))
    outcomes = {}
    for name in checks:
        try:
            outcomes[name] = isolated(partial(outcome_of, name, case, trials))
        except ChildProcessError as error:
            outcomes[name] = Outcome("failed", str(error))
    return outcomes


def import_libraries(*, peers: bool) -> None:
    """Once, so that no fork has to."""
    names = ["timm", "torchvision", "transformers.modeling_utils", "transformers.generation.utils"]
    for name in [*names, "transformers.modeling_layers"]:
        importlib.import_module(name)
    sys.modules["transformers"].logging.set_verbosity_error()
    layer, x = torch.nn.Linear(2, 2), torch.ones(2, 2)
    fxx.export.export(layer, (x,))
    if peers:
        torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]).module()
        torch.compile(layer, backend="eager")(x)
        torch._dynamo.utils.counters.clear()


def print_counts(results: Mapping[str, Mapping[str, Outcome]], checks: list[str]) -> None:
    print(f"\n{f'{len(results)} models':16}{''.join(f'{kind:>9}' for kind in KINDS)}")
    for name in checks:
        counts = Counter(outcomes[name].kind for outcomes in results.values())
        print(f"{name:16}{''.join(f'{counts[kind]:9}' for kind in KINDS)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names of models or families; all by default")
    parser.add_argument("--no-peers", action="store_true", help="skip PyTorch, which is slow")
    parser.add_argument("--peers-file", type=Path, help="keep PyTorch's outcomes here, to reuse")
    parser.add_argument("--verbose", action="store_true", help="print the cause of each outcome")
    options = parser.parse_args()
    models = [m for name in options.models for m in architectures.FAMILIES.get(name, [name])]
    if unknown := set(models) - set(architectures.BUILDERS):
        parser.error(f"no model {unknown.pop()!r}; there are: {', '.join(architectures.BUILDERS)}")

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    import_libraries(peers=not options.no_peers)
    file = options.peers_file
    kept = json.loads(file.read_text()) if file and file.exists() else {}
    checks = [*OURS, *(() if options.no_peers else PEERS)]
    print(f"{'':44}{''.join(f'{name:>15}' for name in checks)}", flush=True)
    results = {}
    for model in models or architectures.BUILDERS:
        known = {name: Outcome(*row) for name, row in kept.get(model, {}).items()}
        missing = [name for name in checks if name not in known]
        outcomes = results[model] = known | isolated(partial(outcomes_of, model, missing), 0)
        print(f"{model:44}{''.join(f'{outcomes[name].kind:>15}' for name in checks)}")
        for name in checks:
            if options.verbose and outcomes[name].detail:
                print(f"  {name}:", "\n    ".join(outcomes[name].detail.splitlines()[:12]))
        sys.stdout.flush()
        if file and not options.no_peers:
            kept[model] = {name: outcomes[name] for name in PEERS}
            file.write_text(json.dumps(kept, indent=1))
    print_counts(results, checks)
    return any(row[name].kind in ("failed", "wrong") for row in results.values() for name in OURS)


if __name__ == "__main__":
    sys.exit(main())
