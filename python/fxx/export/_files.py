"""Programs to and from `.pt2` files, and to and from those of `torch.export`."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import io
import os
import pickle
import shutil
import tempfile
from typing import IO, TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch

from fxx import _C
from fxx._atomic import replacing
from fxx._C import Package, Program
from fxx.export import _trees
from fxx.export._errors import ArchiveError
from fxx.export.exported_program import Examples, ExportedProgram

if TYPE_CHECKING:
    import torch.export

File = str | os.PathLike[str] | IO[bytes]


def _formats(signature: Any) -> tuple[str, str]:
    return _trees.dumps(_trees.arguments_tree(signature)), _trees.dumps(signature[3])


def leaf_names(exported: ExportedProgram) -> tuple[list[str], list[str]]:
    """What `fxx-run` and the C++ API call the program's inputs and its outputs."""
    signature = exported._program.signatures()[None]
    return _C.leaf_names(*_formats(signature), _trees.identifiers(signature[0]))


def _pack(exported: ExportedProgram) -> Package:
    signatures = exported._program.signatures()
    formats = {index: _formats(signature) for index, signature in signatures.items()}
    names = _trees.identifiers(signatures[None][0])
    return Package(exported._program, exported._tensors(), formats, names)


def _unpack(package: Package, tensors: Any, examples: Any) -> ExportedProgram:
    program = package.program(
        {
            index: _trees.loads(*formats, package.argument_names if index is None else [])
            for index, formats in package.formats().items()
        }
    )
    return with_state(program, tensors, examples)


def with_state(program: Program, tensors: Any, examples: Any) -> ExportedProgram:
    """`tensors` has the state in order, or by path."""
    state_dict: dict[str, torch.Tensor] = {}
    constants: dict[str, torch.Tensor] = {}
    for i, (_, path, persistent) in enumerate(program.state()):
        tensor = tensors[i if isinstance(tensors, list) else path]
        (state_dict if persistent else constants)[path] = tensor
    return ExportedProgram(program, state_dict, constants, examples)


@runtime_checkable
class HoldsProgram(Protocol):
    """A lowered module."""

    def _shared_program(self) -> ExportedProgram: ...


def save(
    ep: ExportedProgram | HoldsProgram,
    f: File,
    *,
    extra_files: dict[str, Any] | None = None,
    opset_version: dict[str, int] | None = None,
    pickle_protocol: int = 2,
) -> None:
    """Write a program to a path or a binary file, in a form that `torch.export.load` reads too.

    A path is replaced only once the new file is whole. `extra_files` maps names to text or bytes.
    `pickle_protocol` is for the example inputs, and `opset_version` has no effect.
    """
    if isinstance(ep, HoldsProgram):
        ep = ep._shared_program()
    if not isinstance(ep, ExportedProgram):
        raise TypeError(
            f"save needs an fxx.export.ExportedProgram, but got a {type(ep).__name__}. "
            "fxx.from_torch converts one of torch.export's"
        )
    package = _pack(ep._as_edited(portable=True))
    examples = _dump_examples(ep.example_inputs, package, pickle_protocol)
    with replacing(f) if isinstance(f, (str, os.PathLike)) else _binary(f) as file:
        package.write(examples, extra_files or {}, functools.partial(_write_all, file))


def _binary(file: Any) -> contextlib.nullcontext[IO[bytes]]:
    if isinstance(file, io.TextIOBase) or not (hasattr(file, "read") or hasattr(file, "write")):
        raise TypeError(f"f must be a path or a binary file, but is a {type(file).__name__}")
    return contextlib.nullcontext(file)


def _write_all(file: IO[bytes], data: memoryview) -> None:
    # The memory lasts only for this call, and a file of the user's own making might keep it.
    rest = data if isinstance(file, (io.BufferedWriter, io.BytesIO)) else bytes(data)
    while (written := file.write(rest)) is not None and written < len(rest):
        rest = rest[written:]


def _tensors_in(value: Any) -> dict[int, torch.Tensor]:
    """The plain tensors that pickling would reach, by their id."""
    tensors: dict[int, torch.Tensor] = {}

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, torch.Tensor):
                return None
            if hasattr(item, "__tensor_unflatten__"):
                raise pickle.PicklingError("loading a subclass would run its code")
            if type(item) in (torch.Tensor, torch.nn.Parameter) and not item.is_meta:
                tensors[id(item)] = item
            return id(item)

    Finder(io.BytesIO()).dump(value)
    return tensors


def _dump_examples(examples: Examples | None, package: Package, protocol: int) -> bytes:
    """They are a convenience, so those that cannot be pickled are left out."""
    if examples is None:
        return b""
    stream = io.BytesIO()
    try:
        # `torch.save` would write all the storage of a view.
        tensors = _tensors_in(examples)
        views = {key: each for key, each in tensors.items() if each.layout is torch.strided}
        trimmed = tensors | dict(zip(views, package.trimmed(list(views.values())), strict=True))
        torch.save(copy.deepcopy(examples, trimmed), stream, pickle_protocol=protocol)
    except (pickle.PicklingError, AttributeError, TypeError):
        return b""
    return stream.getvalue()


def _load_examples(data: bytes) -> Examples | None:
    try:
        args, kwargs = torch.load(io.BytesIO(data), weights_only=True)
        return tuple(args), dict(kwargs)
    except Exception:
        return None


def load(
    f: File,
    *,
    extra_files: dict[str, Any] | None = None,
    expected_opset_version: dict[str, int] | None = None,
    mmap: bool = False,
) -> ExportedProgram:
    """Read a program that fxx or `torch.export` saved. No code from the file runs.

    The program owns its weights, and every checksum is verified. With `mmap`, the weights of a path
    stay in the file instead: they are not verified, and nothing may write into the file while they
    are in use.
    `extra_files` is filled with the file's own, as text where they are UTF-8.

    Raises:
        ArchiveError: if the file is no `.pt2` archive, is damaged, or is too new or too large.
    """
    is_path = isinstance(f, (str, os.PathLike))
    name = os.fspath(f) if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None)
    with open(f, "rb") if isinstance(f, (str, os.PathLike)) else _binary(f) as file:
        path = os.fsencode(name) if is_path and name and os.path.isfile(name) else None
        if mmap and path is None:
            raise ValueError("mmap=True needs the path of a regular file")
        try:
            package = _read(file) if path is None else Package.open(path, mmap)
            examples = functools.partial(_load_examples, package.example_inputs())
            exported = _unpack(package, package.state(), examples)
        except (ArchiveError, ValueError, RecursionError) as error:
            shown = repr(name) if isinstance(name, str) else "the archive"
            raise ArchiveError(f"cannot load {shown}: {error}") from None
    if extra_files is not None:
        for key, contents in package.extra_files().items():
            extra_files[os.fsdecode(key)] = contents
            with contextlib.suppress(UnicodeDecodeError):
                extra_files[os.fsdecode(key)] = contents.decode()
    return exported


def _read(file: IO[bytes]) -> Package:
    """From the file's position on, and a piece at a time."""
    try:
        start = file.tell()
        file.seek(0, os.SEEK_END)
    except (AttributeError, OSError):  # A pipe or a download, and a zip file is read from its end.
        with tempfile.TemporaryFile() as spool:
            shutil.copyfileobj(file, spool)
            return _read(spool)
    end = file.tell()
    start = start if start < end else 0  # It has just been written to.

    def read(offset: int, count: int) -> bytes:
        file.seek(start + offset)
        return bytes(file.read(count))

    package = Package.read(end - start, read)
    file.seek(end)
    return package


def program_to_torch(ep: ExportedProgram) -> torch.export.ExportedProgram:
    from torch._export.serde import schema, serialize

    exported = ep._as_edited(portable=True)
    text = _pack(exported).json_for_torch()
    model = serialize._bytes_to_dataclass(schema.ExportedProgram, text.encode())
    theirs = serialize.ExportedProgramDeserializer().deserialize(
        model, dict(exported.state_dict), dict(exported.constants), exported.example_inputs
    )
    root: Any = theirs.module_call_graph[0].signature
    root.in_spec, root.out_spec = exported.call_spec
    return theirs


def program_from_torch(ep: torch.export.ExportedProgram) -> ExportedProgram:
    from torch._export.serde import serialize

    if any(hasattr(each, "__tensor_flatten__") for each in (ep.constants | ep.state_dict).values()):
        ep = ep.run_decompositions({})  # It leaves the ordinary tensors inside them.
    # Only the graph is wanted, since the tensors are shared. Older versions serialize all.
    serializer = serialize.ExportedProgramSerializer()
    options = [
        name for name in inspect.signature(serializer.serialize).parameters if "serialize_" in name
    ]
    model = serializer.serialize(ep, **dict.fromkeys(options, False)).exported_program
    try:
        package = Package.from_json(serialize._to_json_bytes(model))
        return _unpack(package, ep.constants | ep.state_dict, ep.example_inputs)
    except ArchiveError as error:
        raise ArchiveError(f"cannot convert the program: {error}") from None
