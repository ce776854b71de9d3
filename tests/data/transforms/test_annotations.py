"""Boxes and masks stay aligned with the image through every transform."""

import copy
import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vit_jax.data.codecs.crop_decoding import RegionReader
from vit_jax.data.codecs.images import EncodedImage
from vit_jax.data.transforms.augmentation import Augmentation, PadAndCrop
from vit_jax.data.transforms.evaluation import EvalTransform
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.data.transforms.randaugment import POLICIES, RandAugment


def create_example(height, width):
    """Returns a white rectangle on black, with its box and masks."""
    x0, y0, x1, y1 = width // 5, height // 3, width // 2, 3 * height // 4
    mask = np.zeros((height, width), np.uint8)
    mask[y0:y1, x0:x1] = 1
    return {
        "image": np.dstack([255 * mask] * 3),
        "boxes": np.array([[x0, y0, x1, y1]], np.float32),
        "segmentation": mask,
        "depth": 2 * mask.astype(np.float32),
        "text": "unchanged",
    }


@given(
    source_size=st.tuples(st.integers(150, 500), st.integers(150, 500)),
    method=st.sampled_from(["inception", "mild", "pad", "none", "eval"]),
    resize=st.sampled_from(["squash", "short-side"]),
    crop_fraction=st.sampled_from([0.7, 1.0]),
    is_jpeg=st.booleans(),
    seed=st.integers(0, 999),
)
def test_annotations_match_the_pixels(source_size, method, resize, crop_fraction, is_jpeg, seed):
    example, size = create_example(*source_size), (24, 32)
    if is_jpeg:
        Image.fromarray(example["image"]).save(buffer := io.BytesIO(), "JPEG", quality=98)
        example["image"] = EncodedImage("a.jpg", buffer.getvalue())
    original = copy.deepcopy(example)
    preprocessing = Preprocessing(resize=resize, crop_fraction=crop_fraction)
    transform = (
        EvalTransform(preprocessing, size, 3)
        if method == "eval"
        else Augmentation(
            RegionReader(3, True), size, preprocessing, method, True, POLICIES["none"]
        )
    )
    result = transform(example, np.random.default_rng(seed))
    np.testing.assert_equal(example, original)
    assert result["text"] == "unchanged"
    assert (result["boxes"].shape, result["boxes"].dtype) == ((1, 4), np.float32)
    x0, y0, x1, y1 = result["boxes"][0]
    assert 0 <= x0 <= x1 <= size[1]
    assert 0 <= y0 <= y1 <= size[0]
    y, x = np.indices(size) + 0.5
    distance = np.minimum.reduce([x - x0, x1 - x, y - y0, y1 - y])  # Positive inside the box.
    is_foreground, gray = result["segmentation"] == 1, result["image"][..., 0]
    assert is_foreground[distance > 0.01].all()
    assert not is_foreground[distance < -0.01].any()
    np.testing.assert_array_equal(result["depth"], 2 * is_foreground)
    assert (gray[distance > 0.5] > 128).all()
    assert (gray[distance < -0.5] < 128).all()


def test_padding_fills_segmentation_with_255_and_depth_with_0():
    ones = np.ones((32, 32), np.uint8)
    example = {"image": ones[..., None], "segmentation": ones, "depth": ones}
    result = PadAndCrop()(example, np.random.default_rng(0))
    is_padding = result["image"][..., 0] == 0
    assert is_padding.any()
    np.testing.assert_array_equal(result["segmentation"], np.where(is_padding, 255, 1))
    np.testing.assert_array_equal(result["depth"], ~is_padding)


@given(seed=st.integers(0, 999), policy=st.sampled_from(["strong1", "deit"]))
def test_randaugment_is_photometric_if_there_are_annotations(seed, policy):
    example = create_example(40, 48)
    result = RandAugment(POLICIES[policy], Preprocessing())(example, np.random.default_rng(seed))
    assert result["boxes"] is example["boxes"]
    for region in (np.s_[16:27, 12:21], np.s_[:10], np.s_[33:], np.s_[:, :6], np.s_[:, 27:]):
        assert np.ptp(result["image"][region][..., 0]) == 0
    assert result["image"][0, 0, 0] == result["image"][-1, -1, 0]
