"""Checks that no import in the package leads back to its own module, in a function or not."""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def imported_names(tree: ast.AST) -> Iterator[str]:
    """Imports for annotations never run, and are left out."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imported_names(node)


def find_cycle(folder: Path) -> list[str]:
    """Each module in the result imports the next."""
    files = {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): file
        for file in sorted(folder.rglob("*.py*"))
        if file.suffix in (".py", ".pyi")
    }
    imports = {
        module: {
            name if name in files else name.rpartition(".")[0]
            for name in imported_names(ast.parse(file.read_text()))
        }
        for module, file in files.items()
        if file.suffix == ".py"
    }
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def main() -> int:
    cycle = find_cycle(ROOT / "python")
    print("imports:", " -> ".join(cycle) or "no cycle")
    return 1 if cycle else 0


if __name__ == "__main__":
    sys.exit(main())
