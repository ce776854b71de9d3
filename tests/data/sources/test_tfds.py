import importlib.util
import io
import json
import shutil

import cloudpickle
import numpy as np
import pytest
import tensorflow_datasets as tfds
from builders import create_tiny_config
from PIL import Image

import vit_jax
from vit_jax import UserError
from vit_jax.data.sources.registry import open_dataset


class Shades(tfds.core.GeneratorBasedBuilder):
    """Like ImageNet, it has a test split with no labels."""

    VERSION = "1.0.0"

    def _info(self):
        label = tfds.features.ClassLabel(names=["light", "dark"])
        features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(103), "test": self._generate_examples(5, -1)}

    def _generate_examples(self, count, label=None):
        for index in range(count):
            file = io.BytesIO()
            Image.new("RGB", (9, 7), (index, 250 * (1 - index % 2), 0)).save(file, "PNG")
            yield index, {"image": file.getvalue(), "label": label or index % 2}


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    builder = Shades(data_dir=tmp_path_factory.mktemp("tfds"), file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return builder


@pytest.mark.parametrize("split", ["train", "train[:98%]", "train[50%:]", "train[3:-4]+train[:2%]"])
def test_split_slices_match_tfds(builder, split):
    actual = open_dataset("shades", tfds_data_dir=builder.data_dir_root).select(split)
    actual = cloudpickle.loads(cloudpickle.dumps(actual))  # As in a worker process.
    expected = builder.as_data_source(split)
    assert len(actual) == len(expected)
    for index, example in enumerate(actual):
        image, label = example["image"], example["label"]
        np.testing.assert_array_equal(vit_jax.read_image(image), expected[index]["image"])
        assert label == expected[index]["label"]


def test_features_are_read_and_a_split_without_values_is_skipped(builder):
    dataset = open_dataset(builder.data_dir, features={"label": "float"}, with_labels=False)
    assert (list(dataset.splits), dataset.class_names) == (["train"], ())
    for example in dataset.select("train"):
        assert type(example["label"]) is np.float32
        assert example["label"] == vit_jax.read_image(example["image"])[0, 0, 0] % 2
    with pytest.raises(UserError, match=r"no feature 'age'\. It has image, label"):
        open_dataset(builder.data_dir, features={"age": "float"})


@pytest.mark.slow
def test_training_evaluates_on_the_automatic_test_split(builder, tmp_path):
    config = create_tiny_config(
        dataset="shades", tfds_data_dir=builder.data_dir_root, total_steps=30
    )
    record = vit_jax.train(config, tmp_path)
    assert (record["eval/count"], record["eval/top1"]) == (10, 1)
    model = vit_jax.load(tmp_path)
    assert model.description.class_names == ("light", "dark")
    assert vit_jax.evaluate(model, builder.data_dir)["count"] == 10


def test_unavailable_datasets_and_unsupported_formats_raise(builder, tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"not in .* the tfds extra"):
        open_dataset("cifar10", tfds_data_dir=str(tmp_path))
    with pytest.raises(UserError, match=r"neither a directory nor a TFDS.*Did you mean 'cifar10"):
        open_dataset("cifra10", tfds_data_dir=str(tmp_path))
    info = shutil.copytree(builder.data_dir, tmp_path / "copy") / "dataset_info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fileFormat": "parquet"}))
    with pytest.raises(UserError, match="neither ArrayRecord nor TFRecord"):
        open_dataset(str(info.parent))
