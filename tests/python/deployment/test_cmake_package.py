"""examples/cpp, built as a project of its own against the installed package."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxx
from deployment_helpers import FXX_RUN
from language_models import greedy, prompt, tiny, with_static_cache

EXAMPLE = Path(__file__).parents[3] / "examples" / "cpp"
CMAKE = shutil.which("cmake", path=sysconfig.get_path("scripts")) or "cmake"


def run(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("é example")
    source = shutil.copytree(EXAMPLE, folder / "source")
    run(CMAKE, "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={fxx.cmake_prefix_path}")
    run(CMAKE, "--build", folder)
    assert "images: float32[batch, 3, 16, 16]" in run(folder / "classifier", folder, env={})
    return folder


def test_nothing_links_python(build):
    for program in (build / "classifier", FXX_RUN):
        libraries = [line.split()[0] for line in run("ldd", program).splitlines()]
        assert {"libfxx.so", "libtorch_cpu.so"} <= set(libraries)
        assert not [name for name in libraries if "python" in name]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 4)

    def forward(self, images):
        return self.head(self.norm(self.conv(images)).relu().mean((2, 3)))


@pytest.mark.parametrize("library", [fxx, torch], ids=["fxx", "torch"])
def test_python_loads_what_cpp_saved(build, library):
    program = library.export.load(build / "classifier.pt2")
    eager = Classifier().eval()
    eager.load_state_dict(program.state_dict)
    assert eager.norm.num_batches_tracked == 1
    images = torch.randn(7, 3, 16, 16)
    scores = program.module()(images)
    assert_close(scores, eager(images))

    expected = (scores + torch.tensor([0.1, 0.2, 0.3, 0.4]).log()).softmax(1).max(1)
    assert_close(library.export.load(build / "choose.pt2").module()(scores), tuple(expected))


def test_chat_gives_eagers_tokens(build):
    model, ids = tiny(), prompt(1, 5)
    expected = greedy(model, ids, 9)[0].tolist()
    fxx.export.save(with_static_cache(model), build / "model.pt2")
    printed = run(build / "chat", build / "model.pt2", *map(str, [expected[-1], *ids[0].tolist()]))
    assert [*map(int, printed.split())] == expected[: expected.index(expected[-1]) + 1]


def test_another_libtorch_is_refused(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.18)\nproject(other NONE)\nfind_package(fxx REQUIRED)"
    )
    settings = [f"-DCMAKE_PREFIX_PATH={fxx.cmake_prefix_path}", f"-DFXX_TORCH_DIR={tmp_path}"]
    done = subprocess.run([CMAKE, ".", *settings], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert "Set FXX_TORCH_DIR" in " ".join(done.stderr.split())
