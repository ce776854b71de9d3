"""The built-in dataset: scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak)."""

import numpy as np

from vit_jax.data.codecs.images import EncodedImage
from vit_jax.data.dataset import Dataset, Example, Split


def open_digits() -> Dataset:
    from sklearn.datasets import load_digits  # Slow to import, and only needed here.

    digits = load_digits()
    images = np.rint(digits.images * (255 / 16)).astype(np.uint8)

    def read_example(index: int) -> Example:
        return {
            "image": EncodedImage(f"digits[{index}]", images[index]),
            "label": int(digits.target[index]),
        }

    examples = Split(len(images), read_example)
    order = np.random.RandomState(0).permutation(len(images)).tolist()  # A version-stable stream.
    splits = {"test": examples.take(order[:360]), "train": examples.take(order[360:])}
    return Dataset("digits", tuple("0123456789"), splits, fingerprint="digits")
