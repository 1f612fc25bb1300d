"""The entry point of quantization."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fxx.export import ExportedProgram
from fxx.graph_module import GraphModule
from fxx.quantization._calibration import Calibration
from fxx.quantization._inference import Batch, inference_copy
from fxx.quantization._layers import Survey
from fxx.quantization._report import Report, measure
from fxx.quantization._rewrite import Rewriter
from fxx.quantization._selection import lossy_layers, named_layers
from fxx.quantization._storage import Storage


class _Findings(NamedTuple):
    survey: Survey
    storage: Storage
    calibration: Calibration


class Quantizer:
    """Call `observe` on some typical batches, and then `quantize`.

    It works on a copy of the model, taken at once and put in eval mode.

    Args:
        keep_float: Layers to leave alone, by their names in the report or those of modules around
            them. `*` stands for any text.
        max_error: A layer that would lose more than this on the first batch stays float too.
    """

    def __init__(
        self,
        model: GraphModule | ExportedProgram,
        *,
        keep_float: Iterable[str] = (),
        max_error: float = 0.05,
    ) -> None:
        self._keep_float = [keep_float] if isinstance(keep_float, str) else [*keep_float]
        if not all(isinstance(name, str) for name in self._keep_float):
            raise TypeError("keep_float must have the names of layers, such as ['lm_head']")
        if not max_error >= 0:
            raise ValueError(f"max_error must be a share such as 0.05, but is {max_error}")
        self._max_error = max_error
        if not isinstance(model, (GraphModule, ExportedProgram)):
            raise TypeError(
                "Quantizer needs an fxx.GraphModule or an fxx.export.ExportedProgram, but got a "
                f"{type(model).__module__}.{type(model).__name__}. Capture the model with "
                "fxx.symbolic_trace or fxx.export.export, or convert PyTorch's with fxx.from_torch"
            )
        with _plain_modes():
            self._model = inference_copy(
                model if isinstance(model, GraphModule) else model.module()
            )
        self._findings: _Findings | None = None
        self._first_batch = Batch((), {})

    def observe(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> None:
        """Run the float model on a batch, and note the values that its layers read."""
        batch = _batch(args, kwargs)
        with _plain_modes():
            findings = self._findings or self._examine(batch)
            findings.calibration.observe(batch)
            if self._findings is None:
                self._findings, self._first_batch = findings, batch.clone()

    def quantize(self) -> GraphModule:
        """A new module that is called like the model, and has int8 layers."""
        findings = self._require_findings("quantize")
        if not findings.survey.layers and findings.survey.float_layers:
            reason = next(iter(findings.survey.float_layers.values()))
            warnings.warn(f"every layer stays float, the first because {reason}", stacklevel=2)
        with _plain_modes():
            return Rewriter(*findings).module

    def report(
        self, args: tuple[Any, ...] | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> Report:
        """The error of each layer on a batch, by default the first that was observed."""
        findings = self._require_findings("report")
        is_given = args is not None or kwargs is not None
        batch = _batch(() if args is None else args, kwargs) if is_given else self._first_batch
        with _plain_modes():
            return measure(*findings, batch)

    def _examine(self, batch: Batch) -> _Findings:
        survey = Survey(self._model, batch)
        survey = survey.without(named_layers(survey, self._keep_float))
        storage = Storage(survey)
        return _Findings(survey, storage, Calibration(survey, storage))

    def _require_findings(self, method: str) -> _Findings:
        if self._findings is None:
            raise RuntimeError(
                f"{method}() needs the ranges of the activations, and nothing has been observed. "
                "Call observe(args) on some typical batches first."
            )
        survey, _, calibration = self._findings
        with _plain_modes():
            lossy = lossy_layers(survey, calibration, self._first_batch, self._max_error)
        survey = survey.without(lossy)
        return _Findings(survey, Storage(survey), calibration)


def _batch(args: Any, kwargs: Any) -> Batch:
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple such as (x,), but is a {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, but is a {type(kwargs).__name__}")
    return Batch(tuple(args), kwargs or {})


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    """The result must not depend on the modes that the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield
