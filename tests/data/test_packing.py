import numpy as np
import pytest
from builders import write_images
from dataset_writers import read_contents

import vit_jax
from vit_jax import UserError
from vit_jax.data import packing
from vit_jax.data.sources.registry import open_dataset


def test_only_larger_images_are_downscaled_and_names_are_preserved(tmp_path, cli):
    write_images(tmp_path / "data", {"big": 1}, size=(90, 120))
    write_images(tmp_path / "data", {"small": 1}, size=(20, 50))
    cli("pack", tmp_path / "data", tmp_path / "out", "--size=30")
    big, small = open_dataset(str(tmp_path / "out")).select("train")
    assert vit_jax.read_image(big["image"]).shape == (30, 40, 3)
    assert small["image"].content == (tmp_path / "data/small/0.png").read_bytes()
    assert big["image"].name.endswith("big/0.png")


def test_arrays_keep_their_channels(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(2, 6, 6, 10), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", images=images, labels=[0, 1])
    vit_jax.pack(tmp_path / "a.npz", tmp_path / "out")
    actual = [
        vit_jax.read_image(x["image"], 10)
        for x in open_dataset(str(tmp_path / "out")).select("all")
    ]
    np.testing.assert_array_equal(actual, images)


def test_unreadable_files_are_listed_and_skipped_only_on_request(tmp_path, capsys):
    data = write_images(tmp_path / "data", {"a": 5, "b": 5})
    for name in ("a/1.png", "b/3.png"):
        (data / name).write_text("no")
    with pytest.raises(UserError, match="The 2 image"):
        vit_jax.pack(data, tmp_path / "out")
    stderr = capsys.readouterr().err
    assert "a/1.png" in stderr
    assert "b/3.png" in stderr
    with pytest.raises(UserError, match="not finished"):
        open_dataset(str(tmp_path / "out"))
    assert vit_jax.pack(data, tmp_path / "out", skip_unreadable=True)["counts"] == {"train": 8}


def test_interrupted_packing_resumes_after_the_last_complete_shard(tmp_path, monkeypatch):
    data = write_images(tmp_path / "data", {"a": 10, "b": 10})
    encoded_names, encode_image = [], packing._encode_image

    def interrupt_once(image, size):
        encoded_names.append(image.name)
        if len(encoded_names) == 10:
            raise KeyboardInterrupt
        return encode_image(image, size)

    monkeypatch.setattr(packing, "IMAGES_PER_SHARD", 8)
    monkeypatch.setattr(packing, "_encode_image", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        vit_jax.pack(data, tmp_path / "out")
    with pytest.raises(UserError, match="at another size"):
        vit_jax.pack(data, tmp_path / "out", size=4)
    previous_count = len(encoded_names)
    vit_jax.pack(data, tmp_path / "out")
    assert len(encoded_names) - previous_count == 12
    assert read_contents(tmp_path / "out", "train[:50%]") == read_contents(data, "train[:50%]")
    assert read_contents(tmp_path / "out", "train") == read_contents(data, "train")
    with pytest.raises(UserError, match="already exists"):
        vit_jax.pack(data, tmp_path / "out")
