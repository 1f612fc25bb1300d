"""What users may rely on. A name or an argument may be added, but never removed or moved.

Running this file adds what is new to `public_api.json`.
"""

import enum
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import fxx
from fxx.cli._main import _parser

PINNED = Path(__file__).with_name("public_api.json")


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == "fxx"


def parameters_of(value):
    """As in a `def`, with `=` for any default. None if it is not called or does not say."""
    if isinstance(value, enum.EnumType):
        return None  # They are Python's, and differ between its versions.
    if isinstance(value, type) and value.__text_signature__:
        # Newer Pythons overlook it beside an `__init__` that is written in C++.
        value = eval(f"lambda {value.__text_signature__[1:-1]}: None")
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    marks = {"POSITIONAL_ONLY": "/", "KEYWORD_ONLY": ":"}
    return " ".join(
        {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(p.kind.name)
        or marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else "=")
        for p in parameters
    )


def members_of(cls):
    own = [base for base in cls.__mro__ if is_ours(base)]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_"))


def names_in(module):
    if hasattr(module, "__all__"):
        return module.__all__
    return [name for name, value in vars(module).items() if name[0] != "_" and is_ours(value)]


def python_api():
    found = pkgutil.walk_packages(fxx.__path__, "fxx.")
    api, classes = {}, set()
    for path in ["fxx", *sorted(info.name for info in found if "._" not in info.name)]:
        module = importlib.import_module(path)
        for name in sorted(names_in(module)):
            value = getattr(module, name)
            api[f"{path}.{name}"] = parameters_of(value) if is_ours(value) else None
            if isinstance(value, type) and value not in classes:
                classes.add(value)
                for member in members_of(value):
                    held = getattr(value, member, None)
                    signature = parameters_of(held) if inspect.isroutine(held) else None
                    api[f"{path}.{name}.{member}"] = signature
    return api


def command_line():
    commands = next(action.choices for action in _parser()._actions if action.choices)
    return {
        f"fxx {name} {flag}": None
        for name, command in commands.items()
        for action in command._actions
        for flag in action.option_strings
    }


def accepts_calls_of(new, old):
    if old is None or new is None:
        return old is None
    new, old = new.split(), old.split()
    by_position = [[p for p in ps if p[0] not in ":*"] for ps in (new, old)]
    if len(by_position[0]) < len(by_position[1]):
        return False
    kept = dict(zip(by_position[1], by_position[0], strict=False))
    for was in old:
        name = was.strip(":=")
        now = kept.get(was) or next((p for p in new if p.strip(":=") == name), None)
        if now is None or (was[0] != "/" and now.strip(":=") != name):
            return False
        if was.endswith("=") and not now.endswith("="):
            return False
        kept[was] = now
    return all(p.endswith(("=", "*")) for p in new if p not in kept.values())


def test_nothing_is_removed_and_all_is_pinned():
    pinned, api = json.loads(PINNED.read_text()), python_api() | command_line()
    assert not [name for name in pinned if name not in api]
    assert not [name for name in pinned if not accepts_calls_of(api[name], pinned[name])]
    assert not [name for name in api if name not in pinned], f"run {__file__}"


@pytest.mark.parametrize(
    ("new", "accepts"),
    [
        ("a b= :c= :d=", True),
        ("a= b= c= **", True),
        ("a b= e= :c=", True),
        ("a :c=", False),
        ("a b=", False),
        ("b= a :c=", False),
        ("a b :c=", False),
        ("/a b= :c=", False),
        ("a :b= :c=", False),
        ("a b= :c= :d", False),
    ],
)
def test_which_changes_break_callers(new, accepts):
    assert accepts_calls_of(new, "a b= :c=") is accepts


if __name__ == "__main__":
    pinned, api = json.loads(PINNED.read_text()), python_api() | command_line()
    pinned |= {name: new for name, new in api.items() if accepts_calls_of(new, pinned.get(name))}
    PINNED.write_text(json.dumps(pinned, indent=0, sort_keys=True) + "\n")
