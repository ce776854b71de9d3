"""RandAugment (Cubuk et al., 2020) as AugReg and DeiT use it, through Pillow."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from vit_jax.data.codecs.images import Pixels
from vit_jax.data.dataset import Example
from vit_jax.data.transforms.annotations import has_annotations
from vit_jax.data.transforms.float_operations import apply_photometric_operation
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.errors import UserError

Policy = Literal["none", "light1", "light2", "medium1", "medium2", "strong1", "strong2", "deit"]


class AugmentationConfig(NamedTuple):
    """The hyperparameters of an augmentation policy."""

    operations: Literal["none", "augreg", "deit"] = "none"
    magnitude: float = 0
    mixup: float = 0
    cutmix: float = 0
    erase: float = 0
    repeats: int = 1


POLICIES = {
    "none": AugmentationConfig(),
    "light1": AugmentationConfig("augreg", 0),
    "light2": AugmentationConfig("augreg", 10, mixup=0.2),
    "medium1": AugmentationConfig("augreg", 15, mixup=0.2),
    "medium2": AugmentationConfig("augreg", 15, mixup=0.5),
    "strong1": AugmentationConfig("augreg", 20, mixup=0.5),
    "strong2": AugmentationConfig("augreg", 20, mixup=0.8),
    "deit": AugmentationConfig("deit", 9, mixup=0.8, cutmix=1.0, erase=0.25, repeats=3),
}


class OperationParameters(NamedTuple):
    """The sampled parameters of one operation."""

    level: float  # The magnitude divided by 10.
    sign: int
    center: tuple[float, float]  # x and y, from 0 to 1.
    fill: Any
    resample: Image.Resampling


Operation = Callable[[Image.Image, OperationParameters], Image.Image]


def _apply_affine(
    image: Image.Image, parameters: OperationParameters, matrix_index: int, amount: float
) -> Image.Image:
    matrix = [1.0, 0, 0, 0, 1, 0]
    matrix[matrix_index] = parameters.sign * parameters.level * amount
    affine = Image.Transform.AFFINE
    return image.transform(
        image.size, affine, matrix, parameters.resample, fillcolor=parameters.fill
    )


def _solarize_add(image: Image.Image, parameters: OperationParameters) -> Image.Image:
    table = [min(255, x + int(110 * parameters.level)) if x < 128 else x for x in range(256)]
    return image.point(table * len(image.getbands()))


def _posterize(image: Image.Image, bits: int) -> Image.Image:
    """`ImageOps.posterize` rejects `bits=0`, which both operation sets can produce."""
    return image.point([x >> (8 - bits) << (8 - bits) for x in range(256)] * len(image.getbands()))


def _apply_cutout(image: Image.Image, parameters: OperationParameters) -> Image.Image:
    x, y = (
        int(fraction * length)
        for fraction, length in zip(parameters.center, image.size, strict=True)
    )
    radius, image = int(40 * parameters.level), image.copy()
    image.paste(parameters.fill, (x - radius, y - radius, x + radius, y + radius))
    return image


def _create_enhancers(factor: Callable[[OperationParameters], float]) -> dict[str, Operation]:
    def create_operation(enhancer: Any) -> Operation:
        return lambda image, parameters: enhancer(image).enhance(factor(parameters))

    enhancers = ("Color", "Contrast", "Brightness", "Sharpness")
    return {enhancer: create_operation(getattr(ImageEnhance, enhancer)) for enhancer in enhancers}


_COMMON_OPERATIONS: dict[str, Operation] = {
    "AutoContrast": lambda image, _: ImageOps.autocontrast(image),
    "Equalize": lambda image, _: ImageOps.equalize(image),
    "Invert": lambda image, _: ImageOps.invert(image),
    "Rotate": lambda image, x: image.rotate(30 * x.sign * x.level, x.resample, fillcolor=x.fill),
    "ShearX": lambda image, x: _apply_affine(image, x, 1, 0.3),
    "ShearY": lambda image, x: _apply_affine(image, x, 3, 0.3),
    "SolarizeAdd": _solarize_add,
}
OPERATIONS: dict[str, dict[str, Operation]] = {
    # Some of these weaken as the magnitude increases, so magnitude 0 is not the identity.
    "augreg": {
        **_COMMON_OPERATIONS,
        **_create_enhancers(lambda x: 0.1 + 1.8 * x.level),
        "Posterize": lambda image, x: _posterize(image, min(8, int(4 * x.level))),
        "Solarize": lambda image, x: ImageOps.solarize(image, int(256 * x.level)),
        "TranslateX": lambda image, x: _apply_affine(image, x, 2, 100),
        "TranslateY": lambda image, x: _apply_affine(image, x, 5, 100),
        "Cutout": _apply_cutout,
    },
    "deit": {
        **_COMMON_OPERATIONS,
        **_create_enhancers(lambda x: 1 + 0.9 * x.sign * x.level),
        "Posterize": lambda image, x: _posterize(image, 4 - int(4 * x.level)),
        "Solarize": lambda image, x: ImageOps.solarize(image, 256 - int(256 * x.level)),
        "TranslateX": lambda image, x: _apply_affine(image, x, 2, 0.45 * image.width),
        "TranslateY": lambda image, x: _apply_affine(image, x, 5, 0.45 * image.height),
    },
}


_SPATIAL_OPERATIONS = {"Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY", "Cutout"}


@dataclasses.dataclass(frozen=True)
class RandAugment:
    """Applies `policy`. An example with boxes or masks gets only photometric operations."""

    policy: AugmentationConfig
    preprocessing: Preprocessing

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        pixels = apply_randaugment(
            example["image"], self.policy, self.preprocessing, rng, has_annotations(example)
        )
        return example | {"image": pixels}


def apply_randaugment(
    pixels: Pixels,
    policy: AugmentationConfig,
    preprocessing: Preprocessing,
    rng: np.random.Generator,
    photometric_only: bool = False,
) -> Pixels:
    """Samples two operations. DeiT applies each with probability 0.5, and jitters its magnitude."""
    is_deit, channels = policy.operations == "deit", pixels.shape[-1]
    if policy.operations == "none":
        return pixels
    if channels not in (1, 3):
        raise UserError(f"pp.augment needs 1 or 3 channels, not {channels}. Set it to none.")
    if not (count := rng.binomial(2, 0.5) if is_deit else 2):
        return pixels
    fill, resample = (128,) * channels, Image.Resampling.NEAREST
    if is_deit:
        fill = tuple(
            round(255 * mean) for mean in preprocessing.get_channel_statistics(channels)[0]
        )
        resample = Image.Resampling["BICUBIC" if preprocessing.filter == "bicubic" else "BILINEAR"]
    operations = OPERATIONS[policy.operations]
    names, sampled_operations = list(operations), []
    if photometric_only:
        names = [name for name in names if name not in _SPATIAL_OPERATIONS]
    for choice, sign, x, y in rng.random((count, 4)).tolist():
        magnitude = min(10, rng.normal(policy.magnitude, 0.5)) if is_deit else policy.magnitude
        parameters = OperationParameters(
            magnitude / 10, 1 if sign < 0.5 else -1, (x, y), fill, resample
        )
        sampled_operations.append((names[int(choice * len(names))], parameters))
    if pixels.dtype != np.uint8:
        for name, parameters in sampled_operations:
            pixels = apply_float_operation(policy.operations, name, pixels, parameters)
        return pixels
    image = Image.fromarray(pixels if channels == 3 else pixels[..., 0])
    for name, parameters in sampled_operations:
        image = operations[name](image, parameters)
    return np.atleast_3d(np.asarray(image))


def apply_float_operation(
    operation_set: str, name: str, pixels: Pixels, parameters: OperationParameters
) -> Pixels:
    """Applies `OPERATIONS[operation_set][name]` to float32 pixels without quantizing them."""
    is_deit = operation_set == "deit"
    result = apply_photometric_operation(name, pixels, parameters.level, parameters.sign, is_deit)
    if result is not None:
        return result
    operation = OPERATIONS[operation_set][name]
    planes = zip(np.moveaxis(pixels, -1, 0), parameters.fill, strict=True)
    return np.dstack(
        [
            np.asarray(operation(Image.fromarray(plane), parameters._replace(fill=fill)))
            for plane, fill in planes
        ]
    )
