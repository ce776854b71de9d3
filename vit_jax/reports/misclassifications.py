"""Stores a classifier's errors in its workdir, so that a report needs neither model nor dataset."""

import collections
from pathlib import Path

import numpy as np

from vit_jax.data.codecs.images import ImageLike, get_image_name, read_image
from vit_jax.data.dataset import Split
from vit_jax.filesystem import write_json
from vit_jax.models.description import Description
from vit_jax.reports.images import encode_thumbnail

_MAX_CONFUSIONS, _MAX_THUMBNAILS = 1000, 24


def save_misclassifications(
    outputs: dict[str, np.ndarray],
    split: Split,
    description: Description,
    split_name: str,
    path: Path,
) -> None:
    """Writes per-class error counts, confusions and the highest-loss misclassified images.

    Args:
      outputs: Per-example `label`, `guess` (the predicted class), its `probability`, and `loss`.
      split: The evaluated examples, in the order of `outputs`.
      description: Provides the class names and the image decoding options.
      split_name: The name of `split` in the report.
      path: The output JSON file.
    """
    labels, predictions = outputs["label"], outputs["guess"]
    class_count = len(description.labels)
    misclassified = np.flatnonzero(labels != predictions)
    confusions = collections.Counter(
        zip(labels[misclassified].tolist(), predictions[misclassified].tolist(), strict=True)
    )
    worst_indices = misclassified[np.argsort(-outputs["loss"][misclassified])[:_MAX_THUMBNAILS]]
    worst = [
        {
            "name": get_image_name(image := split[index]["image"]),
            "label": int(labels[index]),
            "guess": int(predictions[index]),
            "probability": float(outputs["probability"][index]),
            "jpeg": _create_thumbnail(image, description),
        }
        for index in worst_indices.tolist()
    ]
    summary = {
        "split": split_name,
        "classes": description.labels,
        "counts": np.bincount(labels, minlength=class_count).tolist(),
        "errors": np.bincount(labels[misclassified], minlength=class_count).tolist(),
        "confusions": [[*pair, count] for pair, count in confusions.most_common(_MAX_CONFUSIONS)],
        "worst": worst,
    }
    write_json(path, summary)


def _create_thumbnail(image: ImageLike, description: Description) -> str:
    channels, value_range = description.spec.channels, description.preprocessing.value_range
    return encode_thumbnail(read_image(image, channels, value_range=value_range, reduce_large=True))
