"""Categories and file names of the cue-conflict images of Geirhos et al. (2019)."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from vit_jax.data.labels import load_imagenet_ids, match_classes
from vit_jax.errors import UserError

# The ImageNet class indices of each category, as inclusive ranges.
_CATEGORIES = {
    "airplane": "404",
    "bear": "294-297",
    "bicycle": "444 671",
    "bird": "8 10-16 18-20 22-24 80-83 87-96 98-100 127-133 135-145",
    "boat": "472 554 625 814 914",
    "bottle": "440 720 737 898 899 901 907",
    "car": "436 511 817",
    "cat": "281-286",
    "chair": "423 559 765 857",
    "clock": "409 530 892",
    "dog": "152-191 193-203 205-226 228-241 243-250 252-257 259 261-263 265-268",
    "elephant": "385 386",
    "keyboard": "508 878",
    "knife": "499",
    "oven": "766",
    "truck": "555 569 656 675 717 734 864 867",
}
CATEGORY_NAMES = list(_CATEGORIES)
_FILE_STEM_PATTERN = re.compile(rf"({'|'.join(CATEGORY_NAMES)})\d*-({'|'.join(CATEGORY_NAMES)})\d*")


def parse_cues(path: str) -> tuple[int, int] | None:
    """Returns the (shape, texture) category indices of a name such as cat4-oven1.png, or None."""
    match = _FILE_STEM_PATTERN.fullmatch(Path(path).stem.lower())
    return (CATEGORY_NAMES.index(match[1]), CATEGORY_NAMES.index(match[2])) if match else None


def get_imagenet_indices(category: str) -> list[int]:
    """Returns the ImageNet class indices that belong to `category`."""
    spans = ([int(end) for end in span.split("-")] for span in _CATEGORIES[category].split())
    return [index for span in spans for index in range(span[0], span[-1] + 1)]


def create_category_matrix(labels: Sequence[str]) -> Float[np.ndarray, "classes categories"]:
    """Creates the matrix that averages class probabilities within each category.

    Args:
      labels: The model's class names: either ImageNet's or `CATEGORY_NAMES`.

    Returns:
      A matrix whose columns sum to 1.
    """
    try:
        ids = [
            [load_imagenet_ids()[i] for i in get_imagenet_indices(name)] for name in CATEGORY_NAMES
        ]
        class_indices = [match_classes(category, labels) for category in ids]
    except UserError:
        class_indices = [[index] for index in match_classes(CATEGORY_NAMES, labels)]
    matrix = np.zeros((len(labels), len(CATEGORY_NAMES)), np.float32)
    for category, indices in enumerate(class_indices):
        matrix[indices, category] = 1 / len(indices)
    return matrix
