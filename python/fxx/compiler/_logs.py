"""Logs of graph breaks and recompiles. `FXX_LOGS` switches them on."""

import logging
import os
import warnings

_LOGGERS = {topic: logging.getLogger(f"fxx.{topic}") for topic in ("graph_breaks", "recompiles")}


def log_break(name: str, cause: str) -> None:
    _LOGGERS["graph_breaks"].debug("Graph break in %s: %s", name, cause)


def log_recompile(name: str, guard: str) -> None:
    _LOGGERS["recompiles"].debug("Recompiling %s, because this guard failed: %s", name, guard)


def _switch_on(topics: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(name)s] %(message)s"))
    for topic in topics.replace(",", " ").split():
        if (logger := _LOGGERS.get(topic.lstrip("+").lower())) is None:
            warnings.warn(f"FXX_LOGS has {topic!r}, but knows {', '.join(_LOGGERS)}", stacklevel=1)
            continue
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
        logger.propagate = False


_switch_on(os.environ.get("FXX_LOGS", ""))
