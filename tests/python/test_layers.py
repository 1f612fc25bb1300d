from layers import faults, layers_in


def test_includes_against_the_order_are_found(tmp_path):
    files = {
        "ir/graph.h": '#include "fxx/ir/name.h"\n#include "fxx/cpython/frames.h"',
        "ir/deep/print.cpp": "#include <pybind11/pytypes.h>\n#include <vector>",
        "cpython/frames.h": '#include <Python.h>\n#include "fxx/ir/graph.h"',
        "stray/a.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    layers = layers_in("## Layers\n| `ir` | a |\n| `cpython` | b |\n## Other\n| `stray` | c |")
    assert [fault.removeprefix(f"{tmp_path}/") for fault in faults(tmp_path, layers)] == [
        "stray: a layer needs both a folder and a row in the table",
        "ir/deep/print.cpp: ir must build without Python, but includes pybind11/pytypes.h",
        "ir/graph.h: fxx/cpython/frames.h is not in a layer above ir",
    ]
