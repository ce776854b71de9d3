import json

import numpy as np
import pytest
from builders import create_tiny_config, write_images
from PIL import Image

import vit_jax
from vit_jax import UserError
from vit_jax.data.codecs.images import read_16_bit_samples
from vit_jax.data.sources.registry import open_dataset


def write_12_bit_images(root):
    """The classes differ by 8 of 4096 levels, so 8-bit rounding would make them identical."""
    for name, level in (("dark", 3208), ("light", 3216)):
        (root / name).mkdir(parents=True)
        for index in range(20):
            samples = np.full((16, 16), level, np.uint16)
            samples.flat[index] += 1
            Image.fromarray(samples).save(root / name / f"{index}.png")
    return root


def test_12_bit_images_reach_the_model_at_full_precision(tmp_path, capsys):
    dataset = write_12_bit_images(tmp_path / "data")
    fields = {"pp.value_range": (3200, 3224), "total_steps": 40}
    metrics = vit_jax.train(create_tiny_config(dataset=str(dataset), **fields), tmp_path / "run")
    assert metrics["eval/top1"] == 1
    assert "value range: 3200 to 3224" in capsys.readouterr().err
    model = vit_jax.load(tmp_path / "run")
    assert model.description.preprocessing.value_range == (3200, 3224)
    assert vit_jax.predict(model, dataset / "light" / "0.png")[0][0]["label"] == "light"


@pytest.mark.slow
def test_packed_12_bit_images_keep_their_detected_range(tmp_path):
    vit_jax.pack(write_12_bit_images(tmp_path / "data"), tmp_path / "packed", size=8)
    image = open_dataset(str(tmp_path / "packed")).select("train")[0]["image"]
    assert np.median(read_16_bit_samples(image)) in (3208, 3216)
    fields = {"dataset": str(tmp_path / "packed"), "pp.augment": "light2", "report": True}
    vit_jax.train(create_tiny_config(**fields), tmp_path / "run")
    assert vit_jax.load(tmp_path / "run").description.preprocessing.value_range == (0, 4095)


def test_corrupt_headers_are_listed_before_step_1(tmp_path, capsys):
    dataset = write_images(tmp_path / "data", {"a": 10, "b": 10})
    for name in ("a/3.png", "b/4.png"):
        (dataset / name).write_text(name)
    with pytest.raises(UserError, match="The 2 images"):
        vit_jax.train(create_tiny_config(dataset=str(dataset)), tmp_path / "run")
    listed = capsys.readouterr().err
    assert "a/3.png" in listed
    assert "b/4.png" in listed
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_with_the_half_epoch_default_length_reopens(tmp_path):
    vit_jax.train(create_tiny_config(total_steps=1), tmp_path / "base")
    dataset = write_images(tmp_path / "data", {"a": 500, "b": 500})
    config = create_tiny_config(
        dataset=str(dataset), pretrained=str(tmp_path / "base"), total_steps=None
    )
    vit_jax.train(config | {"total_steps": 40}, tmp_path / "run")  # 800 images need 50 steps.
    assert vit_jax.train(config, tmp_path / "run")["step"] == 40
    assert json.loads((tmp_path / "run" / "config.json").read_text())["total_steps"] == 40
