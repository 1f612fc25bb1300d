"""Graphs as outlines and as pages, for the command and for notebooks."""
