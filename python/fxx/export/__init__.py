"""Captures a model as a graph of ATen operators, as `torch.export` does."""

from fxx.export import passes
from fxx.export._decompositions import CustomDecompTable, default_decompositions
from fxx.export._errors import ArchiveError, DroppedEffectWarning, ExportError, InputError
from fxx.export._export import draft_export, export, register_dataclass
from fxx.export._files import load, save
from fxx.export._record import Record
from fxx.export._unflatten import FlatArgsAdapter, InterpreterModule, UnflattenedModule, unflatten
from fxx.export.dynamic_shapes import AdditionalInputs, Dim, ShapesCollection, dims
from fxx.export.exported_program import ExportedModule, ExportedProgram
from fxx.export.graph_signature import ExportGraphSignature, ModuleCallEntry, ModuleCallSignature

__all__ = [
    "AdditionalInputs",
    "ArchiveError",
    "CustomDecompTable",
    "Dim",
    "DroppedEffectWarning",
    "ExportError",
    "ExportGraphSignature",
    "ExportedModule",
    "ExportedProgram",
    "FlatArgsAdapter",
    "InputError",
    "InterpreterModule",
    "ModuleCallEntry",
    "ModuleCallSignature",
    "Record",
    "ShapesCollection",
    "UnflattenedModule",
    "default_decompositions",
    "dims",
    "draft_export",
    "export",
    "load",
    "passes",
    "register_dataclass",
    "save",
    "unflatten",
]
