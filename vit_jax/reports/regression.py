"""Stores a regression run's predictions, so that a report needs neither model nor dataset.

Training imports this module, so it must not import Matplotlib, which is slow to load.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.data.codecs.images import ImageLike, ValueRange, get_image_name, read_image
from vit_jax.data.dataset import Split
from vit_jax.errors import UserError
from vit_jax.filesystem import write_json
from vit_jax.reports.images import encode_thumbnail
from vit_jax.workdir import REGRESSION_FILE

_MAX_POINTS, _MAX_THUMBNAILS = 2000, 12


def save_regression_summary(
    workdir: Path,
    split_name: str,
    split: Split,
    target_names: Sequence[str],
    expected: np.ndarray,
    predicted: np.ndarray,
    upright: bool,
    value_range: ValueRange | None = None,
) -> None:
    """Writes evenly spaced predictions, and the examples with the largest errors.

    An example's error is the largest, over targets, of its absolute error divided by the target's
    standard deviation. A NaN prediction counts as an infinite error.

    Args:
      workdir: Receives regression.json.
      split_name: The name of `split` in the report.
      split: The evaluated examples, in the order of `expected`.
      target_names: One name per target.
      expected: Ground-truth values of shape (examples, targets).
      predicted: Predictions with the same shape and units.
      upright: If true, applies the EXIF orientation to thumbnails.
      value_range: The black and white levels of 16-bit images.
    """
    shape = len(split), len(target_names)
    expected, predicted = (np.asarray(x, np.float64).reshape(shape) for x in (expected, predicted))
    # Rounding can give a constant target a tiny nonzero standard deviation.
    std = np.where(np.ptp(expected, axis=0) > 0, expected.std(0), 1)
    errors = np.nan_to_num((np.abs(predicted - expected) / std).max(1), nan=np.inf)
    worst = [
        {
            "name": get_image_name(image := split[index]["image"]) or str(index),
            "image": _create_thumbnail(image, upright, value_range),
            "expected": expected[index].tolist(),
            "predicted": predicted[index].tolist(),
        }
        for index in np.argsort(-errors, kind="stable")[:_MAX_THUMBNAILS].tolist()
    ]
    indices = np.linspace(0, len(split) - 1, min(len(split), _MAX_POINTS)).round().astype(int)
    summary = {
        "split": split_name,
        "targets": list(target_names),
        "expected": expected[indices].tolist(),
        "predicted": predicted[indices].tolist(),
        "worst": worst,
    }
    write_json(workdir / REGRESSION_FILE, summary)


def _create_thumbnail(image: ImageLike, upright: bool, value_range: ValueRange | None) -> str:
    """Returns the empty string for an image with no RGB form, such as a multispectral file."""
    if isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[-1] > 4:
        image = image[..., :3]
    try:
        pixels = read_image(image, upright=upright, value_range=value_range, reduce_large=True)
        return encode_thumbnail(pixels)
    except UserError:
        return ""
