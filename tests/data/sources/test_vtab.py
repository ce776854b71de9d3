"""VTAB's and ReaL's labels, on synthetic records with the features of TFDS's own builders."""

import io

import numpy as np
import pytest
import tensorflow_datasets as tfds
from builders import TINY, create_random_model
from PIL import Image

import vit_jax
from vit_jax.data.sources import vtab
from vit_jax.data.sources.registry import open_dataset


def prepare_dataset(name, root, splits):
    """Writes `splits` to the TFDS data directory `root`, with defaults for omitted features."""

    def fill_defaults(feature, value):
        if isinstance(feature, tfds.features.Image):
            resolution = feature.shape[0] or 8
            Image.new("L" if feature.shape[2] == 1 else "RGB", (resolution, resolution), 1).save(
                file := io.BytesIO(), "PNG"
            )
            return file.getvalue()
        if isinstance(feature, tfds.features.Sequence):
            return [fill_defaults(feature.feature, item) for item in value or []]
        if isinstance(feature, tfds.features.BBoxFeature):
            return tfds.features.BBox(0.0, 0.0, 1.0, 1.0)
        if isinstance(feature, tfds.features.FeaturesDict):
            return {key: fill_defaults(x, (value or {}).get(key)) for key, x in feature.items()}
        if isinstance(feature, tfds.features.Text):
            return ""
        return np.asarray(np.zeros(feature.shape) if value is None else value, feature.np_dtype)[()]

    builder = tfds.builder(name, data_dir=root, try_gcs=False, file_format="array_record")
    builder._split_generators = lambda manager: {
        split: enumerate(fill_defaults(builder.info.features, record) for record in rows)
        for split, rows in splits.items()
    }
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


def read_labels(task, root, split="test"):
    return sorted(
        x["label"] for x in open_dataset(f"vtab/{task}", tfds_data_dir=str(root)).select(split)
    )


@pytest.mark.slow
def test_every_task_names_an_existing_tfds_dataset_and_feature(tmp_path):
    for task in vtab.TASKS.values():
        features = tfds.builder(task.source, data_dir=tmp_path, try_gcs=False).info.features
        assert "image" in features
        assert task.derived_label or "label" in features


@pytest.mark.slow
def test_clevr_counts_objects_and_bins_the_nearest(tmp_path):
    depths = [[7.9, 12, 12], [8.2, 9, 9, 9], [8.5, 9, 9], [9.7] * 10, [10.1] * 3]
    scenes = [{"objects": [{"pixel_coords": [0, 0, z]} for z in row]} for row in depths]
    prepare_dataset("clevr", tmp_path, {"train": scenes * 2, "validation": scenes, "test": [{}]})
    assert read_labels("clevr_count", tmp_path) == [0, 0, 0, 1, 7]
    assert read_labels("clevr_distance", tmp_path) == [0, 1, 1, 4, 5]


@pytest.mark.slow
def test_kitti_bins_the_nearest_vehicle_and_ignores_people(tmp_path):
    objects = [[(0, 5), (1, 30)], [(3, 2), (2, 15)], [(0, 21)], [(3, 2)]]
    scenes = [{"objects": [{"type": t, "location": [0, 0, z]} for t, z in row]} for row in objects]
    prepare_dataset("kitti", tmp_path, dict.fromkeys(("train", "validation", "test"), scenes))
    assert read_labels("kitti_distance", tmp_path) == [0, 1, 2, 3]


@pytest.mark.slow
def test_dsprites_has_800_and_200_white_images_in_16_classes(tmp_path):
    records = [{"label_orientation": i % 40, "label_x_position": i % 32} for i in range(2400)]
    prepare_dataset("dsprites", tmp_path, {"train": records})
    data = open_dataset("vtab/dsprites_orientation", tfds_data_dir=str(tmp_path))
    assert {name: len(x) for name, x in data.splits.items()} == dict(
        train=800, validation=200, test=240
    )
    assert vit_jax.read_image(data.splits["test"][0]["image"]).min() == 255
    for task in ("dsprites_orientation", "dsprites_location"):
        assert set(read_labels(task, tmp_path, "train")) == set(range(16))


@pytest.mark.slow
def test_real_accuracy_accepts_any_label_and_skips_unlabeled_images(tmp_path):
    model = create_random_model(image_size=8, **TINY)
    model.head.bias[...] = model.head.bias[...].at[7].set(100)
    labels = [[7], [3, 7], [3], [], []]
    prepare_dataset(
        "imagenet2012_real", tmp_path, {"validation": [{"real_label": x} for x in labels]}
    )
    names = open_dataset("imagenet2012_real", tfds_data_dir=str(tmp_path)).class_names
    model.description = type(model.description)("ViT", model.spec, class_names=names)
    scores = vit_jax.evaluate(model, "imagenet2012_real", tfds_data_dir=str(tmp_path))
    assert (scores["count"], scores["top1"]) == (3, pytest.approx(2 / 3))
