"""The `fxx` command, and the graph viewer that notebooks share with it."""

from fxx.cli._main import main

__all__ = ["main"]
