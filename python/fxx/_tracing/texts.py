"""Strings that show a proxy, as in `f"{x.shape[0]} rows"`.

They read `Proxy(name)`, as in torch.fx, which will do for a message. When the program looks into
one, or gives it to a node, each such part is replaced by the value, which is then checked.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fxx._C import Proxy, map_aggregate, session
from fxx._tracing.errors import refusal

if TYPE_CHECKING:
    from fxx._symbolic_trace import Tracer
    from fxx._tracing.decisions import Decisions


class Texts:
    def __init__(self, tracer: Tracer, decisions: Decisions) -> None:
        self._tracer, self._decisions = tracer, decisions
        self._shown: dict[str, tuple[Proxy, set[Callable[[Any], str]]]] = {}

    def show(self, proxy: Proxy, convert: Callable[[Any], str], spec: str = "") -> str:
        """What the program gets for `convert(proxy)`."""
        text = f"Proxy({proxy.node.name}{spec and ':'}{spec})"
        self._shown.setdefault(text, (proxy, set()))[1].add(convert)
        session.note_text(self._tracer)
        return text

    def spell_out(self, value: Any) -> Any:
        return map_aggregate(value, self._spell_leaf, mutable=True) if self._shown else value

    def _spell_leaf(self, value: Any) -> Any:
        if isinstance(value, str) and "Proxy(" in value:
            return re.sub("|".join(map(re.escape, self._shown)), self._true_text, value)
        return value

    def _true_text(self, match: re.Match[str]) -> str:
        proxy, conversions = self._shown[match[0]]
        try:
            value = self._decisions.settle_constant(proxy)
            (text,) = {convert(value) for convert in conversions}
        except ValueError:  # It has no example, or was shown in two ways that differ.
            self._decisions.refused = self._decisions.refused or refusal("text")
            raise self._decisions.refused from None
        return text
