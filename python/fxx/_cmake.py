"""Where the C++ package is."""

import os

from fxx import _build_info

# An editable install keeps what was built apart from the Python source.
cmake_prefix_path: str = os.path.dirname(_build_info.__file__)
"""The folder to put on `CMAKE_PREFIX_PATH` for `find_package(fxx)`."""
