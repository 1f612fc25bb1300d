"""The stand-in for a class that a file names and this process does not know."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.utils import _pytree as pytree


class Record(dict[Any, Any]):
    """What a loaded program has in the place of a class that this process does not know.

    Its fields can be read by key, as attributes or by position.
    """

    __module__ = "fxx.export"

    @classmethod
    def of(cls, keys: Iterable[Any], values: Iterable[Any]) -> Record:
        return cls(zip(keys, values, strict=True))

    def __getattribute__(self, name: str) -> Any:
        # A field such as `keys` or `values` must not hide the method, which `dict` code relies on.
        is_field = name in self and not hasattr(dict, name)
        return self[name] if is_field else super().__getattribute__(name)

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


pytree.register_pytree_node(
    Record,
    lambda record: (list(record.values()), list(record)),
    lambda values, keys: Record.of(keys, values),
    serialized_type_name="fxx.export.Record",
    flatten_with_keys_fn=lambda record: (
        [(pytree.MappingKey(key), value) for key, value in record.items()],
        list(record),
    ),
)
