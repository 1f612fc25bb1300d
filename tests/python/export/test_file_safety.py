"""No file is lost, leaked, half written or misread."""

import errno
import gzip
import io
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx
from export_helpers import FORMS, reloaded, saved
from fxx.export import ArchiveError, ExportError, load, save
from helpers import Call, Stateful, assert_same, export, run_python


def save_linear(path, width=64):
    model = nn.Linear(width, width)
    save(export(model, torch.ones(width)), path)
    return model


def is_mapped(tensor, path):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def through_a_handle(program, path):
    with open(path, "wb") as file:
        save(program, file)


def through_pytorch(program, path):
    torch.export.save(fxx.to_torch(program), path)


@pytest.mark.parametrize("write", [save, through_a_handle, through_pytorch])
def test_a_program_is_saved_over_its_own_file(tmp_path, write):
    model, x = save_linear(path := tmp_path / "model.pt2"), torch.randn(64)
    program = load(path)
    assert not is_mapped(program.state_dict["weight"], path)
    write(program, path)
    assert_same(load(path).module()(x), model(x))


@pytest.mark.parametrize("width", [64, 2])
def test_copying_over_the_file_leaves_a_loaded_model_alone(tmp_path, width):
    model, x = save_linear(path := tmp_path / "model.pt2"), torch.randn(64)
    program = load(path)
    save_linear(tmp_path / "next.pt2", width)
    shutil.copyfile(tmp_path / "next.pt2", path)
    assert_same(program.module()(x), model(x))
    assert_same(program.example_inputs[0], (torch.ones(64),))


def test_mapped_weights_are_private(tmp_path):
    save_linear(path := tmp_path / "my módel.pt2", 2)
    before, program = path.read_bytes(), load(path, mmap=True)
    weight = program.state_dict["weight"]
    assert is_mapped(weight, path)
    weight.data.fill_(3)
    assert path.read_bytes() == before
    save(program, path)
    assert (weight.sum(), load(path).state_dict["weight"].sum()) == (12, 12)
    with pytest.raises(ValueError, match="needs the path"):
        load(io.BytesIO(before), mmap=True)


def test_loading_takes_little_more_memory_than_the_weights(tmp_path):
    save_linear(tmp_path / "small.pt2")
    save_linear(path := tmp_path / "model.pt2", 4096)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "deflated.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name), zipfile.ZIP_DEFLATED, 0)
    growths = run_python(f"""
import os, subprocess, fxx
os.chdir({str(tmp_path)!r})
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
fxx.export.load("small.pt2")
before = peak()
pipe = subprocess.Popen(["cat", "model.pt2"], stdout=subprocess.PIPE).stdout
for source in ("model.pt2", open("model.pt2", "rb"), pipe, "deflated.pt2"):
    fxx.export.load(source)
    print(peak() - before)
""")
    for growth in growths.split():
        assert 0.8 < int(growth) / path.stat().st_size < 1.2


class Trickle:
    """It has only `read`, which gives less than it is asked for."""

    def __init__(self, data):
        self.read = lambda count, stream=io.BytesIO(data): stream.read(min(count, 100))  # noqa: B008


def test_any_binary_file_is_read(tmp_path):
    model, x = save_linear(path := tmp_path / "model.pt2"), torch.randn(64)
    data = path.read_bytes()
    (after_header := io.BytesIO(b"header" + data)).seek(6)
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=save, args=(load(path), pipe), daemon=True).start()
    compressed = gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data)))
    for source in (pipe, after_header, compressed, Trickle(data)):
        assert_same(load(source).module()(x), model(x))


def test_no_flipped_bit_loads_as_another_program():
    model, x, stream = (
        nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.25)),
        torch.randn(8),
        io.BytesIO(),
    )
    save(export(model, torch.ones(8)), stream, extra_files={"notes": "v1"})
    refused = 0
    for position in range(0, stream.tell(), 5):
        data, files = bytearray(stream.getvalue()), {}
        data[position] ^= 1 << position % 8
        try:
            program = load(io.BytesIO(data), extra_files=files)
        except ArchiveError:
            refused += 1
            continue
        assert_same((program.module()(x), program.example_inputs[0][0]), (model(x), torch.ones(8)))
        assert files == {"notes": "v1"}
    assert refused > stream.tell() / 10


@pytest.mark.parametrize("mmap", [False, True])
def test_a_damaged_graph_is_named(tmp_path, mmap):
    data = saved(export(lambda x: x * 3.25, torch.ones(4))).getvalue()
    (path := tmp_path / "bad.pt2").write_bytes(data.replace(b"3.25", b"7.25"))
    with pytest.raises(ArchiveError, match=r"bad.pt2.*model.json' fails its checksum"):
        load(path, mmap=mmap)


def records_of(program):
    with zipfile.ZipFile(saved(program)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(records, method=zipfile.ZIP_STORED, streams=False, comment=b""):
    stream = io.BytesIO()
    # Without `seek`, the sizes and the checksum follow the data.
    pipe = type("Pipe", (), {"write": stream.write, "flush": stream.flush})()
    with zipfile.ZipFile(pipe if streams else stream, "w", method) as archive:
        archive.comment = comment
        for name, data in records.items():
            with archive.open(name, "w", force_zip64=zipfile.ZIP64_LIMIT == 0) as file:
                file.write(data)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", ["f2", "f4", "i8", "c8", "u1"])
def test_the_other_byte_order_is_swapped(dtype):
    weight = torch.from_numpy(np.arange(1, 7).astype(dtype))
    records = records_of(export(Stateful(lambda self, x: self.b * x, b=weight), torch.ones(6)))
    records["archive/byteorder"] = b"big"
    records["archive/data/weights/weight_1"] = weight.numpy().byteswap().tobytes()
    assert_same(load(io.BytesIO(zipped(records))).state_dict["b"], weight)
    with pytest.raises(ArchiveError, match="byte order"):
        load(io.BytesIO(zipped(records | {"archive/byteorder": b"middle"})))


def renamed(records, rename):
    return zipped({rename(name): data for name, data in records.items()})


MAC = {"__MACOSX/": b"", "__MACOSX/archive/._archive_format": b"\0\5\x16\7", ".DS_Store": b"?"}
TOOLS = {
    "deflate": lambda records: zipped(records, zipfile.ZIP_DEFLATED),
    "finder": lambda records: zipped(MAC | records, zipfile.ZIP_DEFLATED, streams=True),
    "folders": lambda records: zipped({"archive/": b"", "archive/extra/": b""} | records),
    "shuffled": lambda records: zipped(
        dict(random.Random(0).sample([*records.items()], len(records)))
    ),
    "comment": lambda records: zipped(records, comment=b"signed"),
    "no folder": lambda records: renamed(records, lambda name: name.removeprefix("archive/")),
    "more folders": lambda records: renamed(records, "my módels/{}".format),
    "backslashes": lambda records: renamed(records, lambda name: name.replace("/", "\\")),
}


@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
def test_an_archive_that_was_zipped_again(tmp_path, monkeypatch, tool, zip64):
    model, x = nn.Linear(400, 400), torch.randn(400)
    records = records_of(export(model, torch.ones(400)))
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    (path := tmp_path / "model.pt2").write_bytes(TOOLS[tool](records))
    for mmap in (False, True):
        program = load(path, extra_files=(files := {}), mmap=mmap)
        assert_same(program.module()(x), model(x))
        assert files == {}


def test_an_unknown_compression_is_named():
    records = records_of(export(torch.sin, torch.ones(1)))
    with pytest.raises(ArchiveError, match="zip it again"):
        load(io.BytesIO(zipped(records, zipfile.ZIP_BZIP2)))


SECRET = 12345.678
VIEWS = {
    "first rows": lambda data: data[:2],
    "middle row": lambda data: data[500],
    "column": lambda data: data[:, 3],
    "most columns": lambda data: data[:3, :200],
    "every 100th": lambda data: data[::100, :8].T,
    "expanded": lambda data: data[7, :4].expand(3, 4),
    "windows": lambda data: data[:2, :9].unfold(1, 4, 2),
    "empty": lambda data: data[:0],
}


def among_secrets(*views):
    data = torch.full((1000, 256), SECRET)
    values = torch.randn_like(data)
    is_seen = torch.zeros_like(data, dtype=torch.bool)
    for view in views:
        view(is_seen).fill_(True)
    data = torch.where(is_seen, values, data)
    return [view(data) for view in views]


def assert_keeps_secrets(program):
    assert len(saved(program).getvalue()) < 50_000
    assert np.float32(SECRET).tobytes() not in b"".join(records_of(program).values())


@pytest.mark.parametrize("view", VIEWS)
def test_an_example_does_not_bring_its_data_set(view):
    (x,) = among_secrets(VIEWS[view])
    program = export(lambda x, batch: x + batch["xs"][0], x, batch={"xs": [x.requires_grad_()]})
    assert_keeps_secrets(program)
    for each in (reloaded(program), torch.export.load(saved(program))):
        (loaded,), keywords = each.example_inputs
        assert_same(loaded, x)
        assert loaded is keywords["batch"]["xs"][0]
        assert loaded.requires_grad


def test_an_example_keeps_the_strides_that_the_model_saw():
    (x,) = among_secrets(lambda data: data[:8, 3])
    program = export(lambda x, bits: x * x.stride(0) + bits, x, x.view(torch.int32))
    assert_keeps_secrets(program)
    program = reloaded(program)
    assert_same(program.module()(*program.example_inputs[0]), x * 256 + x.view(torch.int32))


def holding(function, **state):
    """The first word of a name is the kind of state."""
    model = Stateful(function)
    for name, tensor in state.items():
        if name.startswith(("buffer", "transient")):
            model.register_buffer(name, tensor, persistent=name.startswith("buffer"))
        else:
            setattr(model, name, nn.Parameter(tensor, False) if name == "parameter" else tensor)
    return model


@pytest.mark.parametrize("kind", ["parameter", "buffer", "transient", "constant"])
@pytest.mark.parametrize("view", VIEWS)
def test_state_does_not_bring_its_base(view, kind):
    tensor, last = among_secrets(VIEWS[view], lambda data: data[-1, -2:])
    model = holding(
        lambda self, x: (getattr(self, kind) * x, self.buffer_last * x),
        **{kind: tensor, "buffer_last": last},
    )
    program, x = export(model, torch.ones(())), torch.randn(())
    assert_keeps_secrets(program)
    for form in ("loaded", "read_by_torch"):
        assert_same(FORMS[form](program)(x), model(x))
    assert reloaded(program)._tensors()[kind].stride() == tensor.stride()


def test_state_keeps_what_as_strided_reads():
    model = holding(
        lambda self, x: self.buffer.as_strided((4,), (2,), 1) * x, buffer=torch.randn(9)[3:5]
    )
    assert_same(reloaded(export(model, torch.ones(4))).module()(x := torch.randn(4)), model(x))


SHARING = {
    "same": lambda base: (base, base),
    "part": lambda base: (base, base[2:5]),
    "larger": lambda base: (base[2:5], base),
    "overlap": lambda base: (base[:5], base[3:]),
    "strided": lambda base: (base[::2], base[::3]),
    "bits": lambda base: (base, base.view(torch.int32)[1:]),
    "odd bytes": lambda base: (base[1:3], base.view(torch.uint8)[3:10]),
    "wider": lambda base: (base[1:4], base.view(torch.int64)[1:]),
    "conjugate": lambda base: (base, base.view(torch.complex64).conj()),
    "negative": lambda base: (base, base.view(torch.complex64).conj().imag),
    "numpy": lambda base: (base, torch.from_numpy(base.numpy()[2:])),
}


@pytest.mark.parametrize("kind", ["parameter", "buffer_too", "transient", "constant"])
@pytest.mark.parametrize("how", SHARING)
def test_state_shares_memory_as_it_did(tmp_path, how, kind):
    def step(self, x):
        self.buffer.add_(x)
        return getattr(self, kind) * 1

    def make():
        return holding(
            step, **dict(zip(("buffer", kind), SHARING[how](torch.arange(8.0)), strict=True))
        )

    x = torch.tensor(1.7)
    save(reloaded(export(make(), torch.ones(()))), path := tmp_path / "model.pt2")
    for mmap in (False, True):
        module, model = load(path, mmap=mmap).module(), make()
        for _ in range(2):
            assert_same(module(x), model(x))


def test_pytorch_reads_the_values_of_state_that_shares_memory():
    for how in SHARING.values():
        state = dict(zip(("buffer", "transient"), how(torch.randn(8)), strict=True))
        model = holding(lambda self, x: (self.buffer * x, self.transient * x), **state)
        x = torch.tensor(2)
        assert_same(FORMS["read_by_torch"](export(model, x))(x), model(x))


WRITERS = {
    "save": "fxx.export.save(fxx.export.export(model, (x,)), 'out')",
    "folder": "fxx.symbolic_trace(model).to_folder('out')",
}


@pytest.mark.parametrize(("writer", "exists"), [("save", False), ("save", True), ("folder", False)])
def test_a_killed_writer_leaves_nothing(tmp_path, writer, exists):
    if exists:
        (tmp_path / "out").write_bytes(b"old")
    source = f"""
import resource, signal, torch, fxx
model, x = torch.nn.Linear(256, 256), torch.ones(256)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
{WRITERS[writer]}
"""
    done = subprocess.run([sys.executable, "-B", "-c", source], cwd=tmp_path, capture_output=True)
    assert done.returncode == -signal.SIGXFSZ, done.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == ([b"old"] if exists else [])


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444], ids=oct)
def test_a_replacement_is_never_more_readable(tmp_path, monkeypatch, mode):
    gm = fxx.symbolic_trace(save_linear(path := tmp_path / "attributes.pt"))
    path.chmod(mode)
    modes, write = set(), fxx.export._files._write_all

    def watched(file, data):
        modes.add(stat.S_IMODE(os.fstat(file.fileno()).st_mode))
        write(file, data)

    monkeypatch.setattr(fxx.export._files, "_write_all", watched)
    save_linear(path)
    gm.to_folder(tmp_path)
    assert modes == {mode} == {stat.S_IMODE(path.stat().st_mode)}


def test_paths_that_are_no_plain_files(tmp_path):
    (link := tmp_path / "latest.pt2").symlink_to("v1.pt2")
    for _ in range(2):
        model = save_linear(link)
        assert_same(load(tmp_path / "v1.pt2").state_dict["weight"], model.weight)
    assert sorted(os.listdir(tmp_path)) == ["latest.pt2", "v1.pt2"]
    assert link.is_symlink()
    for path, number in [
        (tmp_path, errno.EISDIR),
        (tmp_path / "missing" / "model.pt2", errno.ENOENT),
        ("/dev/full", errno.ENOSPC),
    ]:
        with pytest.raises(OSError, match=str(path)) as caught:
            save_linear(path)
        assert caught.value.errno == number


def test_a_tensor_of_any_rank_is_read():
    model, x = Call(lambda x: x.view([1] * 65).view(-1)), torch.randn(1)
    assert_close(reloaded(export(model, torch.ones(1))).module()(x), x)


def test_save_refuses_what_load_could_not_read():
    def nested(depth):
        return (
            torch.sin
            if depth == 0
            else lambda x: torch.cond(x > 0, nested(depth - 1), torch.cos, (x,))
        )

    stream, program = io.BytesIO(), export(nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(ExportError, match="nested more than"):
        save(export(nested(40), torch.ones(())), stream)
    for name in ("", "folder/", "a\0b"):
        with pytest.raises(ValueError, match="extra file"):
            save(program, stream, extra_files={name: ""})
    program.state_dict["bias"] = torch.ones(3)
    with pytest.raises(ExportError, match="'bias'"):
        save(program, stream)
    assert stream.getvalue() == b""
