"""Applies an image's geometric transforms to its bounding boxes and masks.

"boxes" is float32 [..., 4]: x0, y0, x1, y1 in pixels of the current image. "segmentation" and
"depth" are HW arrays that cover the image.
"""

import numpy as np

from vit_jax.data.dataset import Example

type Window = tuple[float, float, float, float]  # Top, left, height, width, in source pixels.

MASK_FILL_VALUES = {"segmentation": 255, "depth": 0}
_ANNOTATION_KEYS = frozenset({"boxes", *MASK_FILL_VALUES})


def has_annotations(example: Example) -> bool:
    return not _ANNOTATION_KEYS.isdisjoint(example)


def crop_annotations(
    example: Example, source_size: tuple[int, int], window: Window, size: tuple[int, int]
) -> Example:
    """Crops the annotations to `window` and resizes them to `size`.

    Args:
        example: Has any of "boxes", "segmentation" and "depth".
        source_size: The height and width of the image before the crop.
        window: The crop. Mask pixels outside the image get `MASK_FILL_VALUES`.
        size: The output height and width.

    Returns:
        The annotation keys only. Boxes are clipped, so one outside `window` has zero area.
    """
    top, left, height, width = window
    annotations = {}
    if "boxes" in example:
        offset, scale = np.array([left, top] * 2), np.array([size[1] / width, size[0] / height] * 2)
        boxes = (np.asarray(example["boxes"]) - offset) * scale
        annotations["boxes"] = boxes.clip(0, [size[1], size[0]] * 2).astype(np.float32)
    for key, fill_value in MASK_FILL_VALUES.items():
        if key in example:
            mask = np.asarray(example[key])
            rows = _get_nearest_indices(top, height, size[0], mask.shape[0] / source_size[0])
            columns = _get_nearest_indices(left, width, size[1], mask.shape[1] / source_size[1])
            resampled = mask.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
            resampled[(rows < 0) | (rows >= mask.shape[0])] = fill_value
            resampled[:, (columns < 0) | (columns >= mask.shape[1])] = fill_value
            annotations[key] = resampled
    return annotations


def flip_annotations(example: Example, width: int) -> Example:
    """Returns the annotation keys, flipped horizontally in an image of `width` pixels."""
    annotations = {key: np.flip(example[key], 1) for key in MASK_FILL_VALUES if key in example}
    if "boxes" in example:
        boxes = np.asarray(example["boxes"], np.float32)[..., [2, 1, 0, 3]]
        boxes[..., ::2] = (width - boxes[..., ::2]).clip(0, width)
        annotations["boxes"] = boxes
    return annotations


def _get_nearest_indices(start: float, length: float, count: int, scale: float) -> np.ndarray:
    return np.floor((start + (np.arange(count) + 0.5) * length / count) * scale).astype(np.intp)
