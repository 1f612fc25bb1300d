"""A pass as a class."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple

__all__ = ["PassBase", "PassResult"]


class PassResult(NamedTuple):
    graph_module: Any
    modified: bool


class PassBase(abc.ABC):
    def __call__(self, graph_module: Any) -> PassResult | None:
        self.requires(graph_module)
        result = self.call(graph_module)
        self.ensures(graph_module)
        return result

    @abc.abstractmethod
    def call(self, graph_module: Any) -> PassResult | None: ...

    def requires(self, graph_module: Any) -> None:  # noqa: B027
        """Override it to check the module before the pass."""

    def ensures(self, graph_module: Any) -> None:  # noqa: B027
        """Override it to check the module after the pass."""
