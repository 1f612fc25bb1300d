"""Graphs as outlines and as pages, for the command and for notebooks."""

from fxx.export import ExportedProgram
from fxx.graph import Graph


def _draw(subject: ExportedProgram | Graph) -> str:
    from fxx._viewer.page import notebook_html  # It would be a tenth of the import of fxx.

    return notebook_html(subject)


# The viewer knows these classes, so they cannot know it.
Graph._repr_html_ = ExportedProgram._repr_html_ = _draw
