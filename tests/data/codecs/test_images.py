import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vit_jax import UserError, read_image
from vit_jax.data.transforms.augmentation import sample_inception_box, sample_mild_box
from vit_jax.data.transforms.preprocessing import Preprocessing

PIXELS = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
lengths = st.integers(1, 700)


def test_exif_orientation_is_applied_by_default(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Stored rotated 90 degrees counterclockwise.
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), PIXELS)
    np.testing.assert_array_equal(read_image(Image.open(tmp_path / "a.png")), PIXELS)
    assert read_image(tmp_path / "a.png", upright=False).shape == (9, 6, 3)


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (Image.fromarray(np.full((2, 2), 257 * 100, np.uint16)), "PNG", (100, 100, 100)),
        (Image.fromarray(np.full((2, 2), 0.2, np.float32)), "TIFF", (51, 51, 51)),
        (Image.new("CMYK", (2, 2), (255, 0, 255, 0)), "TIFF", (0, 255, 0)),
        (Image.new("RGBA", (2, 2), (0, 0, 255, 51)), "PNG", (204, 204, 255)),
        (Image.new("LA", (2, 2), (0, 0)), "PNG", (255, 255, 255)),
        (Image.new("L", (2, 2), 7), "PNG", (7, 7, 7)),
        (Image.new("RGB", (2, 2), (9, 8, 7)).quantize(), "GIF", (9, 8, 7)),
    ],
)
def test_every_mode_decodes_regardless_of_file_extension(tmp_path, image, format, expected):
    image.save(tmp_path / "a.jpg", format)
    pixels = read_image(tmp_path / "a.jpg")
    assert (pixels.dtype, pixels.shape) == (np.uint8, (2, 2, 3))
    assert (pixels == expected).all()


def test_real_files_of_all_eight_orientations_agree(real_data):
    directory = real_data("image-formats") / "pillow"
    upright = read_image(directory / "hopper.jpg").astype(int)
    for orientation in range(2, 9):
        oriented = read_image(directory / f"hopper_orientation_{orientation}.jpg")
        assert abs(oriented - upright).mean() < 6  # Each was compressed separately.


@pytest.mark.parametrize("corrupt", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[::-1]])
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_corrupt_file_is_named(tmp_path, corrupt, name):
    Image.fromarray(np.tile(PIXELS, (20, 20, 1))).save(file := tmp_path / name)
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(UserError, match=str(file)):
        read_image(file)


def test_an_array_file_never_runs_code(tmp_path):
    np.save(tmp_path / "a.npy", np.array([print], object))
    with pytest.raises(UserError, match=r"a\.npy"):
        read_image(tmp_path / "a.npy")


def test_floats_are_never_scaled_twice():
    np.testing.assert_array_equal(read_image(PIXELS / 255), PIXELS)
    for pixels in (Preprocessing().normalize(PIXELS), PIXELS.astype(np.float32)):
        with pytest.raises(UserError, match="must lie from 0 to 1"):
            read_image(pixels)


def test_channels_first_is_explained():
    with pytest.raises(UserError, match="last in each image"):
        read_image(PIXELS.transpose(2, 0, 1))


@given(
    source_size=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    size=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    resize=st.sampled_from(["squash", "short-side"]),
    fraction=st.sampled_from([0.875, 0.9, 1.0]),
    channels=st.sampled_from([1, 2, 3, 4, 10]),
)
def test_resize_and_crop_returns_the_requested_size(source_size, size, resize, fraction, channels):
    pixels = np.broadcast_to(np.arange(channels, dtype=np.uint8), (*source_size, channels))
    resized = Preprocessing(resize=resize, crop_fraction=fraction).resize_and_crop(pixels, size)
    assert resized.shape == (*size, channels)
    assert (resized == np.arange(channels)).all()


@given(
    lengths, lengths, st.integers(0, 1000), st.sampled_from([sample_inception_box, sample_mild_box])
)
def test_a_random_crop_lies_inside_the_image(height, width, seed, sample_box):
    top, left, rows, columns = sample_box(height, width, np.random.default_rng(seed))
    assert 0 <= top < top + rows <= height
    assert 0 <= left < left + columns <= width


def test_the_inception_crop_spans_the_published_areas_and_ratios():
    rng = np.random.default_rng(0)
    *_, rows, columns = np.transpose([sample_inception_box(375, 500, rng) for _ in range(3000)])
    areas, ratios = rows * columns / (375 * 500), columns / rows
    assert (areas.min(), areas.max()) == (
        pytest.approx(0.05, abs=0.002),
        pytest.approx(1, abs=0.05),
    )
    assert (ratios.min(), ratios.max()) == pytest.approx((0.75, 1.33), abs=0.01)


@pytest.mark.parametrize("shape", [(10**9, 10**9, 3), (10**30, 3), (-5, 4, 3)])
def test_an_invalid_array_header_error_names_the_file(tmp_path, shape):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UserError, match=r"a\.npy"):
        read_image(tmp_path / "a.npy")
