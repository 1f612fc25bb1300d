"""The files of fxx-run, against NumPy and the safetensors package."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from deployment_helpers import FILE, INPUT, fail, save_model, succeed

NUMPY_DTYPES = "b1 u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8 c8 c16".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Copy(nn.Module):
    def forward(self, x):
        return [tensor.clone() for tensor in x]


def arrays_of_each_dtype():
    values = np.arange(24).reshape(2, 3, 4) % 7
    arrays = [(values + 1j if dtype[0] == "c" else values).astype(dtype) for dtype in NUMPY_DTYPES]
    return [*arrays, np.array(2.5), np.zeros((0, 3), "f4"), np.arange(5)]


def write_version(version):
    return lambda file, array: np.lib.format.write_array(file, array, version)


@pytest.mark.parametrize(
    "write",
    [
        np.save,
        lambda file, array: np.save(file, np.array(array, order="F")),
        lambda file, array: np.save(file, array.astype(array.dtype.newbyteorder(">"))),
        write_version((2, 0)),
        write_version((3, 0)),
    ],
    ids=["plain", "fortran", "big-endian", "version 2", "version 3"],
)
def test_npy(write):
    arrays = arrays_of_each_dtype()
    words = [save_model(Copy(), [torch.from_numpy(np.zeros_like(array)) for array in arrays])]
    for i, array in enumerate(arrays):
        with open(f"in{i}.npy", "wb") as file:
            write(file, array)
        words += [f"in{i}.npy", "-o", f"out{i}.npy"]
    succeed(*words)
    for i, array in enumerate(arrays):
        np.testing.assert_array_equal(np.load(f"out{i}.npy"), array, strict=True)


def test_safetensors():
    tensors = [torch.from_numpy(a) for a in arrays_of_each_dtype() if a.dtype != np.complex128]
    small = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    tensors += [torch.randn(3).to(dtype) for dtype in small]
    model = save_model(Copy(), [torch.zeros_like(tensor) for tensor in tensors])
    save_file({f"x.{i}": t for i, t in enumerate(tensors)}, "in.safetensors", {"note": "é"})
    succeed(model, "in.safetensors", "-o", "out.safetensors")
    expected = {f"output.{i}": tensor for i, tensor in enumerate(tensors)}
    torch.testing.assert_close(load_file("out.safetensors"), expected, rtol=0, atol=0)


def test_outputs_with_strides_are_written_in_order():
    class Views(nn.Module):
        def forward(self, x):
            return x.t()[1:], x.conj(), x[0].expand(2, 3)

    x = torch.randn(2, 3, dtype=torch.complex64)
    save_file({"x": x, "other": torch.ones(1)}, "in.safetensors")
    model = save_model(Views(), torch.zeros_like(x))
    fail(INPUT, "no input 'other'", model, "in.safetensors")
    succeed(model, "x=in.safetensors", "-o", "0.npy", "-o", "1.npy", "-o", "2.npy")
    for i, expected in enumerate(Views()(x)):
        assert torch.equal(torch.from_numpy(np.load(f"{i}.npy")), expected)


def npy(descr="'<f4'", shape="(3,)", data=bytes(12), version=1):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY" + struct.pack("<BBH", version, 0, len(header)) + header + data


def safetensors(header=None, data=bytes(12), **changes):
    entry = {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}
    header = header or json.dumps({"x": entry | changes})
    return struct.pack("<Q", len(header)) + header.encode() + data


TWICE = {"dtype": "U8", "shape": [12], "data_offsets": [0, 12]}
DAMAGED = [
    ("is empty", b""),
    ("neither", b"1, 2, 3 and more text"),
    ("zip file", b"PK\3\4" + bytes(20)),
    ("truncated", npy()[:7]),
    ("truncated", npy()[:30]),
    ("truncated", npy()[:-1]),
    ("truncated", npy(shape=f"({2**50},)")),
    ("takes 12 bytes", npy(data=bytes(13))),
    ("version 9", npy(version=9)),
    ("too large", b"\x93NUMPY\2\0\xff\xff\xff\xff"),
    ("no tensor can have", npy(shape=f"(0, {2**62}, {2**62})")),
    ("no tensor can have", npy(shape="(-3,)")),
    ("100 dimensions", npy(shape=str((1,) * 100))),
    ("malformed", npy(shape=f"({2**70},)")),
    ("malformed", npy(descr="''")),
    ("dtype '|O'", npy(descr="'|O'")),
    ("dtype '< '", npy(descr="'<\n'")),
    ("records", npy(descr="[('a', '<f4')]")),
    ("truncated", safetensors()[:20]),
    ("truncated", safetensors()[:-1]),
    ("too large", b"\xff" * 8 + b"{}"),
    ("malformed", safetensors("{nonsense}")),
    ("too deeply", safetensors('{"x":' + "[" * 100_000)),
    ("no valid 'dtype'", safetensors('{"x": 3}')),
    ("dtype 'F4'", safetensors(dtype="F4")),
    ("no valid 'shape'", safetensors(shape=[-3])),
    ("no valid 'data_offsets'", safetensors(data_offsets=[0, 2**63])),
    ("two 'data_offsets'", safetensors(data_offsets=[0])),
    ("takes 8 bytes", safetensors(shape=[2])),
    ("does not begin where", safetensors(json.dumps({"x": TWICE, "y": TWICE}))),
    ("after its last tensor", safetensors(data=bytes(13))),
]


@pytest.mark.parametrize(("part", "data"), DAMAGED, ids=[part for part, _ in DAMAGED])
def test_damaged_files(part, data):
    Path("x").write_bytes(data)
    fail(FILE, part, save_model(nn.ReLU(), torch.randn(3)), "x", "-o", "y.npy")


@pytest.mark.parametrize("data", [npy(), safetensors()], ids=["npy", "safetensors"])
def test_the_same_files_pass_without_their_damage(data):
    Path("x").write_bytes(data)
    assert succeed(save_model(nn.ReLU(), torch.randn(3)), "x") == "output: float32[3] = 0 0 0\n"
