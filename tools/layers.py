"""Checks that each layer includes only those above it in the table of docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHON_HEADER = re.compile(r"Python\.h|pybind11/.*|torch/csrc/(.*python.*|Exceptions\.h)")


def layers_in(manual: str) -> list[str]:
    table = manual.partition("## Layers")[2].partition("\n## ")[0]
    return re.findall(r"^\| `([\w/]+)` \|", table, re.MULTILINE)


def faults(sources: Path, layers: list[str]) -> Iterator[str]:
    def layer_of(path: str) -> str | None:
        return next((layer for layer in layers if path.startswith(f"{layer}/")), None)

    for layer in layers:
        if not (sources / layer).is_dir():
            yield f"{layer}: this layer has no folder"
    for file in sorted(sources.rglob("*.[ch]*")):
        layer = layer_of(file.relative_to(sources).as_posix())
        if layer is None:
            yield f"{file}: its folder needs a row in the table"
            continue
        allowed = layers[: layers.index(layer) + 1]
        for header in re.findall(r'^#\s*include ["<](.+?)[">]', file.read_text(), re.MULTILINE):
            other = re.fullmatch(r"(?:fxx|\.\.)/(.+/.+)", header)
            if other and layer_of(other[1]) not in allowed:
                yield f"{file}: {header} is not in a layer above {layer}"
            if PYTHON_HEADER.fullmatch(header) and not layer.startswith("python/"):
                yield f"{file}: {layer} must build without Python, but includes {header}"


def main() -> int:
    layers = layers_in((ROOT / "docs" / "architecture.md").read_text())
    found = list(faults(ROOT / "src" / "fxx", layers))
    print(*found or [f"layers: all {len(layers)} are in order"], sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
