import json
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from fxx.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def fxx_command(capfd, monkeypatch, tmp_path):
    """Runs the command in this process, in a folder that has cli_models.py as models.py."""
    (tmp_path / "models.py").write_text(Path(__file__).with_name("cli_models.py").read_text())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(*argv):
        capfd.readouterr()
        return Result(main([str(arg) for arg in argv]), *capfd.readouterr())

    before = set(sys.modules)
    yield run
    for name in set(sys.modules) - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def fxx_json(fxx_command):
    def run(*argv):
        code, out, err = fxx_command(*argv, "--json")
        assert code == 0, err
        return json.loads(out)

    return run
