"""What `draft_export` has let pass that `export` would refuse."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class FailureType(enum.IntEnum):
    MISSING_FAKE_KERNEL = 1
    DATA_DEPENDENT_ERROR = 2
    GUARD_ADDED = 3


@dataclass(frozen=True)
class FailureReport:
    failure_type: FailureType
    message: str
    """The cause, the line and a way out, as in an `ExportError`."""


@dataclass(frozen=True)
class DraftExportReport:
    failures: list[FailureReport]

    def successful(self) -> bool:
        return not self.failures

    def __str__(self) -> str:
        if self.successful():
            return "The model exports as it is. Use export in the place of draft_export."
        listed = (f"{i}. {each.message}" for i, each in enumerate(self.failures, 1))
        return "\n\n".join(["The program holds only for calls like the example:", *listed])
