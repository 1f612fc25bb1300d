"""The containers around a call's leaves: as C++ describes them, as JSON, and as PyTorch's specs.

A file only names types. They are looked up among those that are registered with
`torch.utils._pytree`, and nothing is ever imported for one.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import json
import keyword
import math
import re
import sys
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fxx.export._errors import ArchiveError, ExportError
from fxx.export._record import Record
from fxx.export._subclasses import SubclassSpec, qualified

Tree = tuple[Any, Any, list[Any]] | None
"""None for a leaf, and otherwise a type, its context and its children."""
Signature = tuple[list[str], int, list[Tree], Tree]
"""The names of the arguments, how many came by position, their trees, and the result's."""

_VERSION = 1
_NAMED_TUPLE = "collections.namedtuple"
_SEQUENCES: tuple[Any, ...] = (tuple, list, dict, torch.Size)
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_FACTORIES = {cls.__name__: cls for cls in (bool, dict, float, int, list, set, str, tuple)}


def arguments_tree(signature: Signature) -> Tree:
    names, count, trees, _ = signature
    return tuple, None, [(tuple, None, trees[:count]), (dict, names[count:], trees[count:])]


def identifiers(names: list[str]) -> list[str]:
    """PyTorch writes them into code."""
    plain = [re.sub(r"\W|^(?=\d)|^$", "_", name.rstrip("]")) for name in names]
    return [f"{name}_" if keyword.iskeyword(name) else name for name in plain]


def _is_named_tuple(cls: type) -> bool:
    is_known = cls is SubclassSpec or cls in pytree.SUPPORTED_NODES
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and not is_known


def to_spec(tree: Tree) -> pytree.TreeSpec:
    """An object that is not registered becomes a dict of its attributes."""
    if tree is None:
        return pytree.tree_structure(0)
    cls, context, children = tree
    if _is_named_tuple(cls):
        cls, context = collections.namedtuple, cls
    elif cls is torch.Size and cls not in pytree.SUPPORTED_NODES:
        cls = tuple
    elif cls is Record or cls not in pytree.SUPPORTED_NODES:
        cls, context = dict, list(context[0])
    return pytree.TreeSpec(cls, context, [to_spec(child) for child in children])


def dumps(tree: Tree) -> str:
    return json.dumps([_VERSION, _encode(tree)])


def _encode(tree: Tree) -> dict[str, Any]:
    if tree is None:
        return {"type": None, "context": None, "children_spec": []}
    cls, context, children = tree
    node: dict[str, Any] = {"children_spec": [_encode(child) for child in children]}
    known = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    name = known.serialized_type_name if known else pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    is_named = name != pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    if cls is torch.Size or _is_named_tuple(cls):
        named = (name, "null") if cls is torch.Size else (_NAMED_TUPLE, name)
        kind = named if is_named else ("builtins.tuple", "null")
        node["fxx"] = {"name": cls.__name__, "fields": getattr(cls, "_fields", None)}
    elif cls is SubclassSpec:
        kind = "builtins.dict", json.dumps(context.names)
        node["fxx"] = {"subclass": context._replace(metadata=_dump_metadata(context.metadata))}
    elif cls is Record and len(context) > 1:
        kind = context[1]  # As the file had it.
    elif cls is Record or cls not in pytree.SUPPORTED_NODES:
        kind, node["fxx"] = ("builtins.dict", _dump_context(cls, context[0])), {"record": True}
    elif known and known.to_dumpable_context:
        kind = name, known.to_dumpable_context(context)
    else:
        kind = name if is_named else qualified(cls), _dump_context(cls, context)
    return {"type": kind[0], "context": kind[1], **node}


def _dump_context(cls: type, context: Any) -> str:
    try:
        text = json.dumps(context, cls=pytree.EnumEncoder)
        # JSON would turn a key that is a tuple into a list.
        if cls is not dict or _load_context(text) == context:
            return text
    except TypeError:
        pass
    raise ExportError(
        f"a {cls.__name__} with the keys or the context {context!r} cannot be written to a .pt2 "
        "file. Use strings or numbers, or register the type with to_dumpable_context."
    )


def _find_imported(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _dump_metadata(value: Any) -> Any:
    """What a subclass keeps besides tensors. What JSON lacks becomes a tag and the contents."""
    cls = type(value)
    if cls in (type(None), bool, int, str) or (cls is float and math.isfinite(value)):
        return value
    if cls in (float, torch.device):
        return [cls.__name__, str(value)]
    if cls in _SEQUENCES:
        items = value.items() if cls is dict else value
        return [cls.__name__, [_dump_metadata(item) for item in items]]
    if cls in _TORCH_CONSTANTS:
        return [str(value).replace(".", ":"), None]
    name = f"{cls.__module__}:{cls.__qualname__}"
    if isinstance(value, enum.Enum) and _find_imported(name) is cls:
        return [name, value.name]
    if dataclasses.is_dataclass(cls) and hasattr(value, "__dict__") and _find_imported(name) is cls:
        return [name, _dump_metadata(vars(value))]
    raise ExportError(
        f"a tensor subclass with the metadata {value!r} cannot be written to a .pt2 file. Pass and "
        "return the tensors inside it instead"
    )


def _load_metadata(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    tag, contents = stored
    if make := {"float": float, "device": torch.device}.get(tag):
        return make(contents)
    if sequence := next((cls for cls in _SEQUENCES if cls.__name__ == tag), None):
        return sequence(map(_load_metadata, contents))
    found = _find_imported(tag)
    if type(found) in _TORCH_CONSTANTS:
        return found
    if isinstance(found, enum.EnumType):
        return found[contents]
    if isinstance(found, type) and dataclasses.is_dataclass(found):
        instance = object.__new__(found)
        vars(instance).update(_load_metadata(contents))
        return instance
    raise ArchiveError(f"a tensor subclass in it needs {tag!r}. Import that first")


def _load_context(text: str) -> Any:
    def member(value: dict[str, Any]) -> Any:
        if "__enum__" not in value:
            return value
        found = _find_imported(value["fqn"])
        return found[value["name"]] if isinstance(found, enum.EnumType) else value["name"]

    return json.loads(text, object_hook=member)


def loads(arguments: str, result: str, names: list[str]) -> Signature:
    try:
        (version, given), (_, returned) = json.loads(arguments), json.loads(result)
        if version != _VERSION:
            raise ArchiveError(f"its containers have the version {version}, which is too new")
        whole: Any = _decode(given)
        (_, _, positional), (_, keywords, named) = whole[2]
        count = len(positional)
        first = names[:count] if len(names) >= count else [f"args[{i}]" for i in range(count)]
        if len(keywords) != len(named):
            raise ValueError(keywords)
        return [*first, *map(str, keywords)], count, [*positional, *named], _decode(returned)
    except ArchiveError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ArchiveError("the containers around its inputs or results are malformed") from error


def _decode(node: dict[str, Any]) -> Tree:
    name, context, own = node["type"], node["context"], node.get("fxx", {})
    if name is None:
        return None
    children = [_decode(child) for child in node["children_spec"]]
    if "subclass" in own:
        spec = SubclassSpec(*own["subclass"])
        spec.require_consistent(len(children))
        return SubclassSpec, spec._replace(metadata=_load_metadata(spec.metadata)), children
    types = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    if name == _NAMED_TUPLE and _is_named_tuple(types.get(context, object)):
        return types[context], None, children
    if name == _NAMED_TUPLE or "fields" in own:
        fields = own.get("fields")
        plain = torch.Size if own.get("name") == "Size" else tuple
        return (
            (_named_tuple(own["name"], fields, len(children)) if fields else plain),
            None,
            children,
        )
    if name == "collections.defaultdict":
        # PyTorch would import and call whatever the file names.
        factory = _FACTORIES.get(context["default_factory_name"])
        return collections.defaultdict, [factory, context["dict_context"]], children

    unnamed = (cls for cls in pytree.SUPPORTED_NODES if qualified(cls) == name)
    cls = types.get(name) or next(unnamed, None)
    if cls is None or cls is Record or own.get("record"):
        keys = _load_context(context) if isinstance(context, str) and context[:1] == "[" else []
        keys = keys[0] if keys and isinstance(keys[0], list) else keys
        fits = len(keys) == len(children) and all(isinstance(key, str) for key in keys)
        keys = keys if fits else list(range(len(children)))
        return Record, (keys,) if own else (keys, (name, context)), children
    known = pytree.SUPPORTED_SERIALIZED_TYPES.get(cls)
    load = known.from_dumpable_context if known and known.from_dumpable_context else _load_context
    return cls, load(context), children


def _named_tuple(name: str, fields: list[str], count: int) -> type:
    """`collections.namedtuple` would compile the names."""
    if len(fields) != count:
        raise ValueError(fields)
    members: dict[str, Any] = {
        field: property(lambda self, i=i: self[i])  # type: ignore[misc]
        for i, field in enumerate(fields)
        if not field.startswith("_")
    }
    members |= {
        "_fields": tuple(fields),
        "_make": classmethod(tuple.__new__),
        "_asdict": lambda self: dict(zip(fields, self, strict=True)),
        "__new__": lambda cls, *values: tuple.__new__(cls, values),
    }
    return type(name, (tuple,), members)
