"""The examples in the README and in docs/ run, and their links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sysconfig
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fxx

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(OrderedDict(layer=nn.Linear(8, 8), norm=nn.LayerNorm(8)))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.encoder(x).relu())


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pages_with("python")
def test_python_runs(page):
    source = Path("example.py").absolute()
    source.write_text("\n".join(blocks(page, "python")))
    given = {"torch": torch, "fxx": fxx, "model": Small().eval(), "x": torch.randn(4, 8)}
    names = {"__name__": "example"} | (given if page.parent.name == "docs" else {})
    before = set(names) | {"__builtins__"}
    exec(compile(source.read_text(), str(source), "exec"), names)
    assert set(names) > before


def test_the_worked_example_of_compile_prints_what_the_page_shows(capsys):
    page = ROOT / "docs" / "compile.md"
    test_python_runs(page)
    printed = capsys.readouterr().out
    # Guards and line numbers differ between versions.
    shown = "".join(block.partition("Guards of")[0] for block in blocks(page, "text")[:3])
    lines = [line for line in shown.splitlines() if "example.py" not in line]
    assert len(lines) > 10
    assert not [line for line in lines if line not in printed]


@pages_with("sh")
def test_commands_succeed(page):
    x = torch.randn(4, 8)
    fxx.export.save(fxx.export.export(Small(), (x,)), "model.pt2")
    np.save("x.npy", x.numpy())
    Path("net.py").write_text(blocks(ROOT / "docs" / "cli.md", "python")[0])
    if "llm.pt2" in page.read_text():
        test_python_runs(page)
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        elif program in ("fxx", "fxx-run") and ("view" not in words or shutil.which("dot")):
            command = [Path(sysconfig.get_path("scripts")) / program, *words]
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr


@pages_with("cpp")
def test_cpp_is_taken_from_the_example_that_is_built(page):
    example = (ROOT / "examples" / "cpp" / "classifier.cpp").read_text()
    assert not [line for line in "".join(blocks(page, "cpp")).splitlines() if line not in example]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
