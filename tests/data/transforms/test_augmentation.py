import time

import jax
import numpy as np
import pytest
from builders import create_tiny_config
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_sample_image

import vit_jax
from vit_jax.data.codecs.crop_decoding import RegionReader
from vit_jax.data.transforms.augmentation import Augmentation, PadAndCrop
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.data.transforms.randaugment import (
    OPERATIONS,
    POLICIES,
    OperationParameters,
    apply_randaugment,
)
from vit_jax.tasks import mixing
from vit_jax.training import progress
from vit_jax.training.config import PreprocessingConfig

PHOTO = Image.fromarray(load_sample_image("flower.jpg")).resize((224, 224))
PIXELS = np.asarray(PHOTO)
GRAY = (128, 128, 128)


def apply_operation(name, image=PHOTO, level=1.5):
    parameters = OperationParameters(level, 1, (0.5, 0.5), GRAY, Image.Resampling.NEAREST)
    return np.asarray(OPERATIONS["augreg"][name](image, parameters))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Rotate", PHOTO.rotate(45, fillcolor=GRAY)),
        ("Color", ImageEnhance.Color(PHOTO).enhance(2.8)),
        ("Sharpness", ImageEnhance.Sharpness(PHOTO).enhance(2.8)),
        ("Equalize", ImageOps.equalize(PHOTO)),
        ("Posterize", PIXELS & 0b11111100),
        ("Solarize", PIXELS),
        ("SolarizeAdd", np.where(PIXELS < 128, np.minimum(PIXELS.astype(int) + 165, 255), PIXELS)),
        ("Invert", 255 - PIXELS),
        ("TranslateX", np.pad(PIXELS[:, 150:], ((0, 0), (0, 150), (0, 0)), constant_values=128)),
    ],
)
def test_augregs_operations_at_magnitude_15(name, expected):
    np.testing.assert_allclose(apply_operation(name), expected, atol=1)


def test_contrast_preserves_a_uniform_gray_image():
    assert (apply_operation("Contrast", Image.new("RGB", (224, 224), (77, 77, 77))) == 77).all()


def test_cutout_fills_a_square_with_gray():
    assert (apply_operation("Cutout", Image.new("RGB", (224, 224))) == 128).sum() == 3 * 120 * 120


@pytest.mark.parametrize("policy", sorted(set(POLICIES) - {"none"}))
@pytest.mark.parametrize("channels", [1, 3])
def test_every_policy_keeps_the_shape_and_changes_images(policy, channels):
    rng, pixels = np.random.default_rng(0), PIXELS[:40, :48, :channels]
    results = [
        apply_randaugment(pixels, POLICIES[policy], Preprocessing(), rng) for _ in range(100)
    ]
    assert {(x.shape, x.dtype.name) for x in results} == {(pixels.shape, "uint8")}
    assert len({x.tobytes() for x in results}) > 10


def test_fields_override_the_policy():
    assert PreprocessingConfig(augment="deit", cutmix=0).policy == POLICIES["deit"]._replace(
        cutmix=0
    )


def test_pad_and_crop_shifts_by_up_to_4_px_at_32():
    rng, pixels = np.random.default_rng(0), np.zeros((32, 32, 1), np.uint8)
    pixels[16, 16] = 1
    positions = {
        tuple(np.argwhere(PadAndCrop()({"image": pixels}, rng)["image"])[0, :2])
        for _ in range(1500)
    }
    assert positions == {(y, x) for y in range(12, 21) for x in range(12, 21)}


@pytest.mark.parametrize("flip", [False, True])
def test_flipping_mirrors_half_the_images_unless_switched_off(flip):
    reader, rng = RegionReader(3, upright=True), np.random.default_rng(0)
    augment = Augmentation(reader, (224, 224), Preprocessing(), "none", flip, POLICIES["none"])
    outputs = {augment({"image": PIXELS}, rng)["image"].tobytes() for _ in range(20)}
    assert outputs == {PIXELS.tobytes(), PIXELS[:, :: -1 if flip else 1].tobytes()}


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 0), (0, 1), (0.8, 1)])
def test_mixed_targets_equal_pixel_fractions(mixup, cutmix):
    targets = np.eye(4, dtype=np.float32)
    pixels = np.broadcast_to(targets[:, None, None], (4, 12, 20, 4))
    keys = jax.random.split(jax.random.key(0), 200)
    mixed, mixed_targets = jax.vmap(
        lambda key: mixing.mix_examples(pixels, targets, mixup, cutmix, key)
    )(keys)
    np.testing.assert_allclose(mixed.mean((2, 3)), mixed_targets, atol=1e-5)
    is_cut = np.isin(mixed, (0, 1)).all((1, 2, 3, 4))
    assert is_cut.mean() == pytest.approx(bool(cutmix) / (bool(mixup) + bool(cutmix)), abs=0.1)
    assert mixed_targets[:, 0, 0].std() > 0.1


def test_erasing_covers_up_to_a_third_of_a_quarter_of_the_images():
    erased = mixing.erase_randomly(np.zeros((1000, 32, 32, 1), np.float32), 0.25, jax.random.key(0))
    areas = np.mean(erased != 0, (1, 2, 3))
    assert (areas > 0).mean() == pytest.approx(0.25, abs=0.04)
    assert 0.01 < areas[areas > 0].min() < 0.04 < 0.3 < areas.max() < 0.37
    boxes = np.asarray(erased != 0)[areas > 0]
    ratios = boxes.any(2).sum((1, 2)) / boxes.any(1).sum((1, 2))
    assert ratios.min() < 0.4 < 2.5 < ratios.max()


@pytest.mark.slow
def test_training_logs_an_input_bottleneck(tmp_path, monkeypatch, capsys):
    augment = Augmentation.__call__
    monkeypatch.setattr(Augmentation, "__call__", lambda *x: time.sleep(0.003) or augment(*x))
    monkeypatch.setattr(progress, "_INPUT_WARNING_DELAY_SECONDS", 0.2)
    record = vit_jax.train(create_tiny_config(total_steps=40, workers=1), tmp_path)
    assert record["train/input_wait"] > 0.5
    assert capsys.readouterr().err.count("Input is the bottleneck") == 1
