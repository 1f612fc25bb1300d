"""int8 ResNet-18 beside float eager and PyTorch's `quantize_fx`: its speed, and its error."""

from __future__ import annotations

import copy
import importlib.resources
from collections.abc import Sequence
from functools import partial

import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from torchvision.transforms import v2

import fxx
from measure import milliseconds, on_threads, verdict

# From scikit-image. The error is measured on other photographs than those that calibrate.
CALIBRATION = ("astronaut.png", "coffee.png", "motorcycle_left.png", "brick.png", "ihc.png")
HELD_OUT = ("chelsea.png", "rocket.jpg", "camera.png", "coins.png", "grass.png", "retina.jpg")
CROPS = 8


def crops(name: str) -> Tensor:
    prepare = v2.Compose(
        [
            v2.RandomResizedCrop(224, scale=(0.3, 1)),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )
    with (importlib.resources.files("skimage") / "data" / name).open("rb") as file:
        image = Image.open(file).convert("RGB")
    return torch.stack([prepare(image).as_subclass(Tensor) for _ in range(CROPS)])


def with_fxx(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    quantizer = fxx.quantization.Quantizer(fxx.symbolic_trace(model))
    for batch in batches:
        quantizer.observe((batch,))
    return quantizer.quantize()


def with_quantize_fx(model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
    settings = get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(copy.deepcopy(model), settings, (batches[0],))
    for batch in batches:
        observed(batch)
    return quantize_fx.convert_fx(observed)


@torch.no_grad()
def int8() -> None:
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    batches = [crops(name) for name in CALIBRATION]
    modules = with_fxx(model, batches), with_quantize_fx(model, batches), model
    images = torch.cat([crops(name) for name in HELD_OUT])
    print(f"{'ResNet-18, 224 pixels':26}{'fxx':>8}{'quantize_fx':>13}{'eager':>8}")

    *results, expected = (module(images) for module in modules)
    errors = [float((result - expected).norm() / expected.norm()) for result in results]
    agreed = [int((result.argmax(1) == expected.argmax(1)).sum()) for result in results]
    print(f"{'error of the logits':26}{errors[0]:8.2%}{errors[1]:13.2%}")
    print(f"{f'same class, of {len(images)}':26}{agreed[0]:8}{agreed[1]:13}")
    verdict("error over quantize_fx's", errors[0] / errors[1], 1, at_most=True)

    for threads in (1, 2):
        with on_threads(threads):
            ours, theirs, eager = milliseconds([partial(m, images[:1]) for m in modules], 41)
        print(f"{'ms':26}{ours:8.1f}{theirs:13.1f}{eager:8.1f}")
        verdict("speed over eager's", eager / ours, 5)
        verdict("speed over quantize_fx's", theirs / ours, 1)
