"""Checks that each layer includes only those above it in the table of docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FIRST_WITH_PYTHON = "cpython"
PYTHON_HEADER = re.compile(r"Python\.h|pybind11/.*|torch/csrc/(.*python.*|Exceptions\.h)")


def layers_in(manual: str) -> list[str]:
    table = manual.partition("## Layers")[2].partition("\n## ")[0]
    return re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)


def faults(sources: Path, layers: list[str]) -> Iterator[str]:
    folders = {folder.name for folder in sources.iterdir()}
    for name in sorted(folders.symmetric_difference(layers)):
        yield f"{name}: a layer needs both a folder and a row in the table"
    for rank, layer in enumerate(layers):
        allowed = layers[: rank + 1]
        for file in sorted((sources / layer).rglob("*.[ch]*")):
            for header in re.findall(r'^#\s*include ["<](.+?)[">]', file.read_text(), re.MULTILINE):
                other = re.match(r"(?:fxx|\.\.)/([\w.]+)/", header)
                if other and other[1] not in allowed:
                    yield f"{file}: {header} is not in a layer above {layer}"
                if PYTHON_HEADER.fullmatch(header) and FIRST_WITH_PYTHON not in allowed:
                    yield f"{file}: {layer} must build without Python, but includes {header}"


def main() -> int:
    layers = layers_in((ROOT / "docs" / "architecture.md").read_text())
    found = list(faults(ROOT / "src" / "fxx", layers))
    print(*found or [f"layers: all {len(layers)} are in order"], sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
