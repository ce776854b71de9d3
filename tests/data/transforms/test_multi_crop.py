"""The crops and photometric transforms of self-supervised training."""

import colorsys
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps

from vit_jax.data.transforms import multi_crop

PIXELS = np.random.default_rng(0).integers(256, size=(12, 10, 3), dtype=np.uint8)


def apply_transform(transform, pixels=PIXELS, seed=0):
    return transform({"image": pixels}, np.random.default_rng(seed))["image"]


@pytest.mark.parametrize("shift", [-0.1, 0, 0.4])
def test_hue_shift_matches_colorsys(shift):
    colors = np.vstack([PIXELS.reshape(-1, 3), [[0, 0, 0], [9, 9, 9], [7, 7, 1]]]).astype("f")
    hsv = (colorsys.rgb_to_hsv(*color) for color in colors.tolist())
    expected = [colorsys.hsv_to_rgb((hue + shift) % 1, *rest) for hue, *rest in hsv]
    np.testing.assert_allclose(multi_crop.shift_hue(colors[None], shift)[0], expected, atol=1e-3)


def test_grayscale_and_solarization_match_pillow():
    image = Image.fromarray(PIXELS)
    gray = apply_transform(multi_crop.RandomGrayscale(1))
    np.testing.assert_allclose(gray.astype(int), image.convert("L").convert("RGB"), atol=1)
    solarized = apply_transform(multi_crop.RandomSolarize(1))
    np.testing.assert_array_equal(solarized, ImageOps.solarize(image))


def test_blur_has_the_requested_sigma_and_does_not_mix_channels():
    impulse = np.zeros((21, 21, 3), np.float32)
    impulse[10, 10, 0] = 1
    blurred = apply_transform(multi_crop.RandomBlur(1, (2, 2)), impulse)
    assert blurred[..., 0].sum(0) @ np.arange(-10, 11) ** 2 == pytest.approx(4, rel=0.01)
    assert not blurred[..., 1:].any()


@pytest.mark.parametrize("name", ["ColorJitter", "RandomBlur", "RandomSolarize"])
@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_photometric_transforms_are_deterministic_and_preserve_the_format(name, channels, dtype):
    pixels = np.resize(PIXELS, (12, 10, channels)).astype(dtype)
    pixels.flags.writeable = False
    transform_type = getattr(multi_crop, name)
    result = apply_transform(transform := transform_type(probability=1), pixels)
    assert (result.shape, result.dtype) == (pixels.shape, dtype)
    assert 0 <= result.min() <= result.max() <= 255
    assert (result != pixels).any()
    np.testing.assert_array_equal(
        apply_transform(pickle.loads(pickle.dumps(transform)), pixels), result
    )
    assert apply_transform(transform_type(probability=0), pixels) is pixels


def test_crops_have_a_uniform_area_and_stay_inside_the_image():
    crop, rng = multi_crop.RandomAreaCrop((8, 8), (0.1, 0.5)), np.random.default_rng(0)
    top, left, rows, columns = np.transpose([crop.sample_box(300, 400, rng) for _ in range(2000)])
    quantiles = np.quantile(rows * columns / (300 * 400), [0, 0.25, 0.5, 1])
    np.testing.assert_allclose(quantiles, [0.1, 0.2, 0.3, 0.5], atol=0.015)
    assert (top.min(), left.min(), max(top + rows), max(left + columns)) == (0, 0, 300, 400)
    assert crop.sample_box(3, 1000, rng) == (0, 498, 3, 4)
