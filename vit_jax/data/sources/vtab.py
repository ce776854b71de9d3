"""The 19 tasks of VTAB-1k (Zhai et al., 2019), from TFDS, with its splits and labels."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from vit_jax.data.codecs.images import EncodedImage, get_image_name, read_image
from vit_jax.data.dataset import Dataset, Example, Split
from vit_jax.data.sources.features import FeatureRequest
from vit_jax.data.sources.tfds import DerivedLabel, open_by_name
from vit_jax.errors import UserError, format_suggestion

_TRAIN_SIZE, _VALIDATION_SIZE = 800, 200


class VtabTask(NamedTuple):
    source: str
    validation: str = "validation"
    test: str = "test"
    derived_label: DerivedLabel | None = None


def _bin_feature(name: str, class_count: int, value_count: int | None = None) -> DerivedLabel:
    """Bins the integer feature `name`, which has `value_count` values, into equal classes."""
    return DerivedLabel(
        class_count, lambda record: int(record[name]) * class_count // (value_count or class_count)
    )


def _get_object_count_label(record: Any) -> int:
    return len(record["objects"]["size"]) - 3


def _bin_object_distance(record: Any) -> int:
    depth = min(z for _, _, z in record["objects"]["pixel_coords"])
    return int(np.searchsorted([8, 8.5, 9, 9.5, 10], depth))


def _bin_vehicle_distance(record: Any) -> int:
    """Cars, vans and trucks are the first three types. The last class is for no vehicle."""
    objects = zip(record["objects"]["type"], record["objects"]["location"], strict=True)
    distances = [z for object_type, (_, _, z) in objects if object_type < 3]
    return int(np.searchsorted([8, 20], min(distances))) if distances else 3


_LAST_TENTH = "train[90%:]"
_FIFTHS = "train[60%:80%]", "train[80%:]"
_TENTHS = "train[80%:90%]", "train[90%:]"
_HALVES = "test[:50%]", "test[50%:]"

TASKS = {
    "caltech101": VtabTask("caltech101", _LAST_TENTH),
    "cifar100": VtabTask("cifar100", _LAST_TENTH),
    "dtd": VtabTask("dtd"),
    "flowers102": VtabTask("oxford_flowers102"),
    "pets": VtabTask("oxford_iiit_pet", "train[80%:]"),
    "sun397": VtabTask("sun397/tfds"),
    "svhn": VtabTask("svhn_cropped", _LAST_TENTH),
    "camelyon": VtabTask("patch_camelyon"),
    "eurosat": VtabTask("eurosat/rgb", *_FIFTHS),
    "resisc45": VtabTask("resisc45", *_FIFTHS),
    "retinopathy": VtabTask("diabetic_retinopathy_detection/btgraham-300"),
    "clevr_count": VtabTask(
        "clevr", _LAST_TENTH, "validation", DerivedLabel(8, _get_object_count_label)
    ),
    "clevr_distance": VtabTask(
        "clevr", _LAST_TENTH, "validation", DerivedLabel(6, _bin_object_distance)
    ),
    "dmlab": VtabTask("dmlab"),
    "dsprites_location": VtabTask("dsprites", *_TENTHS, _bin_feature("label_x_position", 16, 32)),
    "dsprites_orientation": VtabTask(
        "dsprites", *_TENTHS, _bin_feature("label_orientation", 16, 40)
    ),
    "kitti_distance": VtabTask("kitti", derived_label=DerivedLabel(4, _bin_vehicle_distance)),
    "smallnorb_azimuth": VtabTask("smallnorb", *_HALVES, _bin_feature("label_azimuth", 18)),
    "smallnorb_elevation": VtabTask("smallnorb", *_HALVES, _bin_feature("label_elevation", 9)),
}


def open_task(name: str, data_dir: str | None, manual_dir: str | None) -> Dataset:
    if name not in TASKS:
        raise UserError(f"VTAB has no task '{name}'. {format_suggestion(name, TASKS)}")
    task = TASKS[name]
    dataset = open_by_name(task.source, data_dir, manual_dir, FeatureRequest(), task.derived_label)
    validation = dataset.select(task.validation)
    splits = {
        "train": dataset.select(f"train[:{_TRAIN_SIZE}]"),
        "validation": validation.take(range(min(_VALIDATION_SIZE, len(validation)))),
        "test": dataset.select(task.test),
    }
    if task.source == "dsprites":
        splits = {split_name: _rescale_pixels(split) for split_name, split in splits.items()}
    return dataclasses.replace(dataset, name=f"vtab/{name}", splits=splits)


def _rescale_pixels(split: Split) -> Split:
    """Scales pixels to [0, 255], since dSprites stores white as 1."""

    def read_example(index: int) -> Example:
        example = split[index]
        image, label = example["image"], example["label"]
        return {
            "image": EncodedImage(str(get_image_name(image)), 255 * read_image(image)),
            "label": label,
        }

    return Split(len(split), read_example)
