"""Captures a model as a graph of ATen operators, as `torch.export` does."""

from fxx.export._errors import DroppedEffectWarning, ExportError, InputError
from fxx.export._export import export
from fxx.export.exported_program import ExportedModule, ExportedProgram
from fxx.export.graph_signature import ExportGraphSignature

__all__ = [
    "DroppedEffectWarning",
    "ExportError",
    "ExportGraphSignature",
    "ExportedModule",
    "ExportedProgram",
    "InputError",
    "export",
]
