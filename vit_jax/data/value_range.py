"""Chooses the 16-bit sample values that map to black and white, once per dataset."""

import dataclasses

import numpy as np

from vit_jax.console import log_info
from vit_jax.data.codecs.images import ValueRange, read_16_bit_samples
from vit_jax.data.dataset import Split
from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.errors import UserError

_PROBE_IMAGE_COUNT, _SAMPLE_IMAGE_COUNT = 64, 1024


def detect_value_range(split: Split) -> ValueRange | None:
    """Returns the smallest bit depth's range that holds the sampled values; None for 8-bit data."""
    if not _measure_extrema(split, _PROBE_IMAGE_COUNT):
        return None
    extrema = _measure_extrema(split, _SAMPLE_IMAGE_COUNT)
    minimum, maximum = min(extrema), max(extrema)
    low = -(2 ** (-minimum - 1).bit_length()) if minimum < 0 else 0
    return float(low), float(2 ** max(8, maximum.bit_length()) - 1)


def resolve_value_range(
    preprocessing: Preprocessing, split: Split, override: ValueRange | None
) -> Preprocessing:
    """Sets `value_range` for training on `split`, replacing that of any pretrained model."""
    detected = detect_value_range(split)
    if override and not detected:
        raise UserError(
            "pp.value_range applies to 16-bit images, and the training split has none. Unset it."
        )
    if value_range := override or detected:
        origin = "from pp.value_range" if override else "detected; pp.value_range overrides it"
        log_info(f"16-bit value range: {value_range[0]:g} to {value_range[1]:g} ({origin}).")
    return dataclasses.replace(preprocessing, value_range=value_range)


def warn_if_range_is_missing(preprocessing: Preprocessing, split: Split) -> None:
    """Reports 16-bit input that a model without `value_range` sees as nearly black."""
    if preprocessing.value_range or not (extrema := _measure_extrema(split, 4)):
        return
    if max(extrema) < 2**14:
        log_info(
            f"Warning: sampled 16-bit images reach only {max(extrema)}, but this model has no "
            "value_range and scales 0 to 65535 to 8 bits. Fine-tune it on these images."
        )


def _measure_extrema(split: Split, image_count: int) -> list[int]:
    """Returns the minimum and maximum of each 16-bit image among the first `image_count` drawn."""
    generator = np.random.default_rng(0)
    pool_size = min(len(split), _SAMPLE_IMAGE_COUNT)
    extrema: list[int] = []
    for index in generator.choice(len(split), pool_size, replace=False)[:image_count].tolist():
        try:
            samples = read_16_bit_samples(split[index]["image"])
        except UserError:  # The header check and the data loader report unreadable images.
            continue
        if samples is not None:
            extrema += [int(samples.min()), int(samples.max())]
    return extrema
