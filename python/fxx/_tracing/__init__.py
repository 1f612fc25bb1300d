"""The rare cases of symbolic tracing. The frequent ones are in src/fxx/python/trace."""

import os

import torch

# The instructions of these files are about proxies as objects, not about what they stand for.
UNWATCHED_PATHS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(
        os.path.join(os.path.dirname(torch.__file__), *path.split("/"))
        for path in ("fx/", "overrides.py", "_ops.py", "utils/_pytree.py")
    ),
)
