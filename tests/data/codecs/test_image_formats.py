import io
import json
import struct
import subprocess
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from builders import create_random_model
from PIL import Image

import vit_jax
from vit_jax import UserError, read_image
from vit_jax.cli import main
from vit_jax.data.codecs import images
from vit_jax.data.codecs.crop_decoding import RegionReader
from vit_jax.data.codecs.sample_encoding import encode_samples
from vit_jax.data.dataset import Split
from vit_jax.data.integrity import find_unreadable_images, require_readable_images
from vit_jax.data.loader import require_batch_fits_memory
from vit_jax.data.transforms.augmentation import Augmentation
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.data.transforms.randaugment import (
    OPERATIONS,
    POLICIES,
    OperationParameters,
    apply_float_operation,
)
from vit_jax.data.value_range import detect_value_range, resolve_value_range
from vit_jax.models.description import Description

RGB = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
RAMP = np.arange(1024, dtype=np.uint16).reshape(32, 32)


def create_split(items):
    return Split(len(items), lambda index: {"image": items[index], "label": 0})


def encode_image(pixels, image_format, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("suffix", ["png", "tif", "npy"])
@pytest.mark.parametrize("is_color", [False, True])
def test_every_level_of_a_10_bit_image_is_kept(tmp_path, suffix, is_color):
    write = {"png": imagecodecs.imwrite, "tif": tifffile.imwrite, "npy": np.save}[suffix]
    write(path := tmp_path / f"a.{suffix}", np.dstack([RAMP] * 3) if is_color else RAMP)
    assert detect_value_range(create_split([path])) == (0, 1023)
    pixels = read_image(path, value_range=(0, 1023))
    np.testing.assert_allclose(pixels, np.dstack([RAMP / 1023 * 255] * 3), rtol=1e-6)


def test_the_value_range_is_detected_per_dataset(capsys):
    split = create_split([RAMP // 8, RAMP * 3])
    assert resolve_value_range(Preprocessing(), split, None).value_range == (0, 4095)
    assert "0 to 4095" in capsys.readouterr().err
    assert resolve_value_range(Preprocessing(), split, (5, 3000)).value_range == (5, 3000)
    assert detect_value_range(create_split([RAMP.astype(np.int16) - 1000])) == (-1024, 255)


def test_8_bit_data_stays_uint8():
    pretrained, split = Preprocessing(value_range=(0, 4095)), create_split([RGB])
    assert resolve_value_range(pretrained, split, None).pixel_dtype is np.uint8
    with pytest.raises(UserError, match="applies to 16-bit images"):
        resolve_value_range(pretrained, split, (0, 15))


def test_the_value_range_is_stored_with_the_model_and_is_optional():
    stored = Description.from_name("ViT-Ti/16", image_size=32, depth=1, num_classes=2).to_json()
    del stored["preprocessing"]["value_range"]
    assert Description.from_json(stored).preprocessing.value_range is None
    stored["preprocessing"]["value_range"] = [0, 1023]
    pixels = vit_jax.preprocess(Description.from_json(stored).build(), RAMP)
    np.testing.assert_allclose(pixels[0, ..., 0], RAMP / 1023 * 2 - 1, atol=1e-6)


@pytest.mark.parametrize("random_crop", ["inception", "pad", "none"])
def test_augmentation_keeps_full_precision(random_crop):
    reader = RegionReader(3, True, value_range=(0, 1023))
    augment = Augmentation(reader, (32, 32), Preprocessing(), random_crop, True, POLICIES["none"])
    for seed in range(4):
        pixels = augment({"image": RAMP}, np.random.default_rng(seed))["image"]
        assert (pixels.dtype, pixels.shape) == (np.float32, (32, 32, 3))
        assert len(np.unique(pixels)) > 256


@pytest.mark.parametrize(
    ("operation_set", "name"), [(key, name) for key in OPERATIONS for name in OPERATIONS[key]]
)
def test_float_randaugment_matches_pillow(operation_set, name):
    source = np.tile(RGB // 2 + 40, (8, 8, 1))
    parameters = OperationParameters(0.7, -1, (0.3, 0.6), (128,) * 3, Image.Resampling.NEAREST)
    expected = np.asarray(OPERATIONS[operation_set][name](Image.fromarray(source), parameters))
    actual = apply_float_operation(operation_set, name, source.astype(np.float32), parameters)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=2)  # Pillow truncates to uint8 twice.


@pytest.mark.parametrize("entry", [(0x11A, 2, 3, b"72"), (0x213, 4, 1, b"\0\0\1")])
def test_a_mistyped_exif_tag_does_not_prevent_rotation(tmp_path, entry):
    entries = struct.pack("<HHI4s", 0x112, 3, 1, b"\6") + struct.pack("<HHI4s", *entry)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    (path := tmp_path / "a.jpg").write_bytes(encode_image(RGB, "JPEG", exif=exif))
    np.testing.assert_array_equal(read_image(path), np.rot90(read_image(path, upright=False), -1))


@pytest.mark.parametrize("layout", ["contig", "separate"])
@pytest.mark.parametrize("band_count", [4, 13])
def test_a_multiband_tiff_is_read(tmp_path, layout, band_count):
    bands = np.dstack([RGB] * 5)[..., :band_count]
    samples = (bands if layout == "contig" else bands.transpose(2, 0, 1)).astype(np.uint16) * 257
    options = dict(photometric="minisblack", planarconfig=layout, compression="lzw")
    tifffile.imwrite(path := tmp_path / "a.tif", samples, **options)
    np.testing.assert_array_equal(read_image(path, band_count), bands)
    assert not find_unreadable_images(create_split([path]))


def test_an_extra_band_is_not_alpha(tmp_path):
    bands = np.dstack([RGB, RGB[..., 0]])
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), RGB)
    tifffile.imwrite(tmp_path / "b.tif", bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(UserError, match=r"model\.channels=4"):
        read_image(tmp_path / "b.tif")


def test_a_png_with_a_large_icc_profile_is_read(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png", icc_profile=bytes(2_000_000))
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), RGB)


def test_a_heic_file_is_read(tmp_path):
    heif = pillow_heif.from_pillow(Image.fromarray(RGB))
    heif.save(path := tmp_path / "a.heic", quality=-1, chroma=444, matrix_coefficients=0)
    np.testing.assert_array_equal(read_image(path), RGB)
    assert not find_unreadable_images(create_split([path]))


def test_strip_conversion_equals_whole_image_conversion(monkeypatch):
    image = Image.fromarray(np.tile(np.dstack([RGB, RGB[..., 0]]), (9, 3, 1)))
    expected = read_image(image)
    monkeypatch.setattr(images, "LARGE_IMAGE_PIXELS", 100)
    monkeypatch.setattr(images, "_MIN_REDUCED_RESOLUTION", 40)
    np.testing.assert_array_equal(read_image(image), expected)
    reduced = read_image(image, reduce_large=True)
    np.testing.assert_array_equal(reduced, Image.fromarray(expected).reduce(3))


@pytest.mark.slow
def test_a_169_megapixel_png_takes_under_1_gb(tmp_path):
    Image.new("RGB", (13_000, 13_000), "red").save(tmp_path / "a.png", compress_level=1)
    program = (
        "import pathlib, sys; from vit_jax.data.codecs.crop_decoding import RegionReader;"
        "RegionReader(3, True).read(sys.argv[1], lambda *size: (0, 0, *size), (224, 224));"
        "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    peak_kib = int(subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.png"]))
    assert peak_kib < 2**20


def test_a_batch_larger_than_host_memory_is_refused():
    with pytest.raises(UserError, match="batch=1000000 needs"):
        require_batch_fits_memory(10**6, 10**6, 3 * 2048**2)


def test_every_corrupt_header_is_listed(tmp_path, capsys):
    jpeg, png, tiff = (encode_image(RGB, name) for name in ("JPEG", "PNG", "TIFF"))
    valid = {"a.jpg": jpeg, "b.jpg": jpeg + b"trailer", "c.png": png, "d.tif": tiff}
    corrupt = {"e.jpg": b"", "f.jpg": jpeg[:-300], "g.png": png[:-300], "h.tif": tiff[:-300]}
    for name, content in (valid | corrupt).items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match="The 4 images"):
        require_readable_images([create_split(sorted(tmp_path.iterdir()))])
    listed = capsys.readouterr().err
    assert [name for name in valid | corrupt if name in listed] == list(corrupt)


def test_predict_continues_past_corrupt_files(tmp_path, capsys):
    vit_jax.convert(create_random_model(image_size=8, depth=1, num_classes=2), tmp_path / "model")
    png = encode_image(RGB, "PNG")
    contents = {"a.png": png, "b.png": b"", "c.png": png[:41] + bytes(99) + png[140:], "d.png": png}
    (directory := tmp_path / "images").mkdir()
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    assert main(["predict", str(tmp_path / "model"), str(directory), "--json"]) == 2
    output, errors = capsys.readouterr()
    assert [json.loads(line)["path"][-5:] for line in output.splitlines()] == ["a.png", "d.png"]
    assert [name for name in contents if name in errors] == ["b.png", "c.png"]


def test_downscaling_keeps_16_bit_samples():
    stored = images.EncodedImage("a.png", encode_image(RAMP, "PNG"))
    assert encode_samples(stored, None) is stored
    samples = images.read_16_bit_samples(encode_samples(stored, 16))
    assert (samples.dtype, samples.shape) == (np.uint16, (16, 16, 1))
    np.testing.assert_allclose(samples[8, 8], RAMP[16:18, 16:18].mean(), atol=0.5)
    assert encode_samples(images.EncodedImage("b.png", encode_image(RGB, "PNG")), 16) is None
