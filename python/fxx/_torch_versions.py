"""Where the supported versions of torch differ. C++ has src/fxx/ops/torch_versions.h."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# Their composite kernels ask for plain sizes, and their decompositions in Python do not.
COMPOSITES_FOR_STATIC_SIZES = ("aten.matmul.default",) if torch.__version__ < "2.13" else ()

# The attribute by which it tells Dynamo which sizes of a result vary.
AOT_AUTOGRADS_MARK = (
    "_dynamo_weak_dynamic_indices"
    if torch.__version__ < "2.13"
    else "_dynamo_propagated_dynamic_indices"
)


@contextlib.contextmanager
def compiler_flags() -> Iterator[None]:
    """Make `is_compiling()` and `is_exporting()` true, so that libraries avoid reading data."""
    compiler: Any = torch.compiler
    if hasattr(compiler, "_session_flags"):
        flags = compiler._IS_COMPILING, compiler._IS_EXPORTING
        unset = [flag for flag in flags if not compiler._IS_KEY_IN_TLS(flag)]
        try:
            with compiler._session_flags(*flags):
                yield
        finally:
            # Ctrl-C can come while torch clears them one by one.
            for flag in filter(compiler._IS_KEY_IN_TLS, unset):
                compiler._REMOVE_OBJ_FROM_TLS(flag)
        return
    # Older versions of torch keep them for the whole process.
    saved = compiler._is_compiling_flag, compiler._is_exporting_flag
    compiler._is_compiling_flag = compiler._is_exporting_flag = True
    try:
        yield
    finally:
        compiler._is_compiling_flag, compiler._is_exporting_flag = saved
