from cycles import find_cycle
from layers import faults, layers_in


def test_includes_against_the_order_are_found(tmp_path):
    files = {
        "ir/graph.h": '#include "fxx/ir/name.h"\n#include "fxx/python/frames/a.h"',
        "ir/deep/print.cpp": "#include <pybind11/pytypes.h>\n#include <vector>",
        "python/frames/a.h": '#include <Python.h>\n#include "fxx/ir/graph.h"',
        "stray/a.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    layers = layers_in(
        "## Layers\n| `ir` | a |\n| `python/frames` | b |\n## Other\n| `stray` | c |"
    )
    assert [fault.removeprefix(f"{tmp_path}/") for fault in faults(tmp_path, layers)] == [
        "ir/deep/print.cpp: ir must build without Python, but includes pybind11/pytypes.h",
        "ir/graph.h: fxx/python/frames/a.h is not in a layer above ir",
        "stray/a.h: its folder needs a row in the table",
    ]


def test_a_cycle_through_a_deferred_import_is_found(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/__init__.py").write_text("from p import a")
    (tmp_path / "p/a.py").write_text("import os\nfrom p.b import f")
    (tmp_path / "p/b.py").write_text("if TYPE_CHECKING:\n    from p.a import A")
    assert find_cycle(tmp_path) == []
    (tmp_path / "p/b.py").write_text("def f():\n    from p import a")
    assert set(find_cycle(tmp_path)) == {"p.a", "p.b"}
