"""The fast path for training images, against Pillow."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from vit_jax import UserError, read_image
from vit_jax.data.codecs.crop_decoding import RegionReader, resize_with_simd
from vit_jax.data.codecs.images import EncodedImage
from vit_jax.data.transforms.augmentation import sample_inception_box
from vit_jax.data.transforms.preprocessing import crop, resize

PHOTO = Image.fromarray(load_sample_image("china.jpg")[:421, :635])


def encode_jpeg(orientation=1, mode="RGB", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    PHOTO.convert(mode).save(file := io.BytesIO(), "JPEG", exif=exif, **options)
    return EncodedImage("photo.jpg", file.getvalue())


def read_region(image, seed, target, reader=None):
    reader = reader or RegionReader(3, upright=True)
    return reader.read(
        image, lambda *size: sample_inception_box(*size, np.random.default_rng(seed)), target
    )


def read_region_with_pillow(image, seed):
    pixels = np.asarray(
        ImageOps.exif_transpose(Image.open(io.BytesIO(image.content))).convert("RGB")
    )
    return crop(pixels, sample_inception_box(*pixels.shape[:2], np.random.default_rng(seed)))


@given(
    seed=st.integers(0, 999),
    orientation=st.sampled_from([1, 1, 1, *range(9)]),
    options=st.sampled_from(
        [
            {},
            {"subsampling": 0},
            {"progressive": True},
            {"restart_marker_rows": 1},
            {"mode": "L"},
            {"mode": "CMYK"},
        ]
    ),
)
def test_a_region_has_exactly_pillows_pixels(seed, orientation, options):
    image = encode_jpeg(orientation, **options)
    np.testing.assert_array_equal(
        read_region(image, seed, (224, 224)), read_region_with_pillow(image, seed)
    )


@given(
    seed=st.integers(0, 999),
    resolution=st.sampled_from([8, 16, 32]),
    orientation=st.sampled_from([1, 5]),
)
def test_downscaled_decoding_matches_full_decoding_after_resizing(seed, resolution, orientation):
    image, size = encode_jpeg(orientation), (resolution, resolution)
    # On the grid of 8 px, so that reducing the image does not move the box's edges.
    box = tuple(8 * x for x in sample_inception_box(52, 52, np.random.default_rng(seed)))
    region = RegionReader(3, upright=True).read(image, lambda *_: box, size)
    full = crop(read_image(image), box)
    assert min(region.shape[:2]) >= 2 * resolution
    assert region.size < full.size or min(full.shape[:2]) < 4 * resolution
    actual, expected = (resize(pixels, size, "bilinear").astype(int) for pixels in (region, full))
    assert abs(actual - expected).mean() < 2


def test_the_cache_preserves_pixels_and_avoids_rereading(tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(encode_jpeg().content)
    cached = RegionReader(3, upright=True, cache_bytes=10**7)
    cases = [(seed, (resolution, resolution)) for seed in range(8) for resolution in (16, 224)]
    expected = [read_region(file, *arguments) for arguments in cases]
    for _ in range(2):
        for arguments, pixels in zip(cases, expected, strict=True):
            np.testing.assert_array_equal(read_region(file, *arguments, cached), pixels)
        file.unlink(missing_ok=True)


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(64, 96), (500, 700)])
def test_simd_resize_matches_pillow_within_rounding(filter, size):
    pixels = np.asarray(PHOTO)
    difference = abs(
        resize_with_simd(pixels, size, filter) - resize(pixels, size, filter).astype(int)
    )
    assert difference.mean() < 0.25


def test_errors_name_a_truncated_missing_or_oversized_image(tmp_path):
    content = encode_jpeg().content
    frame = content.index(b"\xff\xc0") + 5
    oversized = content[:frame] + b"\xea\x60" * 2 + content[frame + 4 :]
    for image, message in [
        (EncodedImage("partial.jpg", content[:-5000]), r"partial\.jpg.*truncated"),
        (EncodedImage("oversized.jpg", oversized), r"oversized\.jpg.*exceeds limit"),
        (tmp_path / "gone.jpg", r"gone\.jpg: No such file"),
    ]:
        with pytest.raises(UserError, match=message):
            read_region(image, 0, (224, 224))


def test_region_reader_matches_read_image_for_every_format(real_data):
    files = [x for x in real_data("image-formats").rglob("*") if x.suffix]
    assert len(files) > 40
    for file in files:
        region = RegionReader(3, upright=True).read(file, lambda *size: (0, 0, *size), (999, 999))
        np.testing.assert_array_equal(region, read_image(file), err_msg=file.name)
