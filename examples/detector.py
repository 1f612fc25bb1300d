"""Exports a small detector with its box decoding and NMS, and runs the file in Python and in C++.

    python examples/detector.py

The weights are random: the point is that the number of boxes depends on the image. It needs
torchvision 0.29 or later, whose operators load without Python.
"""

import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch import Tensor, nn

import fxx

STRIDE = 8


class Detector(nn.Module):
    """Each cell of a grid predicts a score, and its distances to the four sides of a box."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(3, 16, STRIDE, STRIDE), nn.ReLU(), nn.Conv2d(16, 5, 1))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        cells = self.head(image[None])[0].permute(1, 2, 0)
        rows, columns = (torch.arange(size) + 0.5 for size in cells.shape[:2])
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        sides = cells[..., 1:].exp()
        boxes = torch.cat([centres - sides[..., :2], centres + sides[..., 2:]], -1) * STRIDE
        scores = cells[..., 0].sigmoid()
        is_likely = scores > scores.mean()
        boxes, scores = boxes[is_likely], scores[is_likely]
        kept = torchvision.ops.nms(boxes, scores, 0.3)
        return boxes[kept], scores[kept]


def save(model: Detector, path: Path) -> None:
    shapes = ({1: fxx.export.Dim("height", min=STRIDE), 2: fxx.export.Dim("width", min=STRIDE)},)
    program = fxx.export.export(model, (torch.randn(3, 64, 64),), dynamic_shapes=shapes)
    fxx.export.save(program, path)


def run_without_python(path: Path, image: Tensor) -> tuple[Tensor, ...]:
    program = Path(sysconfig.get_path("scripts")) / "fxx-run"
    operators = next(Path(torchvision.__file__).parent.glob("_C*.so"))
    given, boxes, scores = (path.with_name(f"{name}.npy") for name in ("image", "boxes", "scores"))
    np.save(given, image.numpy())
    command = [program, "--library", operators, path, given, "-o", boxes, "-o", scores]
    subprocess.run(list(map(str, command)), check=True)
    return tuple(torch.from_numpy(np.load(file)) for file in (boxes, scores))


@torch.no_grad()
def main() -> list[int]:
    model, counts = Detector().eval(), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "detector.pt2"
        save(model, path)
        loaded = fxx.export.load(path).module()
        for image in (torch.randn(3, 64, 64), torch.randn(3, 96, 120)):
            expected = model(image)
            torch.testing.assert_close(loaded(image), expected)
            torch.testing.assert_close(run_without_python(path, image), expected)
            counts.append(len(expected[0]))
    return counts


if __name__ == "__main__":
    print("Boxes in each image, the same as eager's from Python and from fxx-run:", *main())
