"""Raises on import if the installed torch is not the one that fxx was compiled for."""

import torch

from fxx._build_info import TORCH_VERSION


def minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


if minor_version(torch.__version__) != minor_version(TORCH_VERSION):
    raise ImportError(
        f"this fxx was built for torch {minor_version(TORCH_VERSION)}, but torch "
        f"{torch.__version__} is installed. Either install "
        f"'torch=={minor_version(TORCH_VERSION)}.*', or build fxx again for your torch with "
        "'pip install --no-build-isolation --no-deps --force-reinstall <the fxx source>'."
    )
