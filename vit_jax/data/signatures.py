"""Content signatures, which identify an image across copies and re-encodings."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.codecs import images
from vit_jax.data.dataset import Example, Split
from vit_jax.data.parallel import map_indices
from vit_jax.data.sources import file_cache
from vit_jax.errors import UserError
from vit_jax.runtime import hardware

# A digest of the bytes, a 128-bit perceptual hash, and a class index. A hash of 0 is unknown.
SIGNATURE = np.dtype([("digest", "<u8"), ("hash", "<u8", 2), ("label", "<i8")])
_HASH_FILE = "perceptual_hashes.npy"
_MAX_HAMMING_DISTANCE = 8
_MAX_GROUP_SIZE = 16  # A larger cluster is similar images, as from a fixed camera.
_FREQUENCIES = np.argsort(np.add.outer(range(32), range(32)), None, kind="stable")[1:129]
_DCT = np.cos(np.outer(np.arange(32), np.arange(32) + 0.5) * np.pi / 32) / 4


@dataclasses.dataclass(frozen=True)
class PackedImage(images.EncodedImage):
    signature: tuple[int, ...]  # Of the original, before any resizing.


def compute_signature(image: images.ImageLike) -> tuple[int, ...]:
    """Returns the digest and the two words of the perceptual hash."""
    return _compute_digest(image), *_compute_perceptual_hash(image)


def _compute_digest(image: Any) -> int:
    """Returns 0 for a file that cannot be read."""
    if isinstance(image, PackedImage):
        return image.signature[0]
    try:
        content = images.read_encoded_image(image).content
    except UserError:
        return 0
    digest = hashlib.sha256(content if isinstance(content, bytes) else content.tobytes())
    return int.from_bytes(digest.digest()[:8])


def _compute_perceptual_hash(image: Any) -> Sequence[int]:
    if isinstance(image, PackedImage):
        return image.signature[1:]
    try:
        encoded = images.read_encoded_image(image)
        source: images.ImageLike = encoded
        with images.translate_decoder_errors(encoded.name):
            if isinstance(encoded.content, bytes) and encoded.content.startswith(b"\xff\xd8"):
                source = images.open_header(encoded)
                source.draft("L", (64, 64))
            gray = images.read_image(source, 1, reduce_large=True)[..., 0]
    except UserError:  # Unreadable or multi-band: only identical bytes match.
        return 0, 0
    thumbnail = Image.fromarray(gray.astype(np.float32)).resize((32, 32), Image.Resampling.BILINEAR)
    coefficients = (_DCT @ np.asarray(thumbnail) @ _DCT.T).ravel()[_FREQUENCIES]
    scale = np.median(np.abs(coefficients))
    if scale < 0.25:  # A flat image's signs are rounding noise.
        return 0, 0
    # The threshold is above 0 because upsampling makes some coefficients exactly 0.
    return np.packbits(coefficients > scale / 8).view("<u8").tolist()


def scan_split(split: Split) -> np.ndarray:
    """Returns an array of `SIGNATURE`. Perceptual hashes are cached by the images' digests."""

    def read_digest_and_label(example: Example) -> tuple:
        label = example.get("label", 0)  # Unlabeled examples form one class.
        label = np.argmax(label) if np.ndim(label) else label
        return _compute_digest(example["image"]), (0, 0), int(label)

    def write_hashes(directory: Path) -> None:
        hashes = _map_examples(
            lambda x: _compute_perceptual_hash(x["image"]), split, "Finding duplicates"
        )
        np.save(directory / _HASH_FILE, np.array(hashes, "<u8").reshape(-1, 2))

    signatures = np.array(_map_examples(read_digest_and_label, split, "Hashing images"), SIGNATURE)
    key = _HASH_FILE, hashlib.sha256(signatures["digest"].tobytes()).hexdigest()
    signatures["hash"] = np.load(file_cache.get_cached_directory(key, write_hashes) / _HASH_FILE)
    return signatures


def _map_examples(function: Callable[[Example], Any], split: Split, description: str) -> list[Any]:
    return map_indices(
        lambda i: function(split[i]), len(split), description, hardware.get_cpu_count()
    )


def group_duplicates(signatures: np.ndarray) -> np.ndarray:
    """Returns a group id for each image, which its duplicates share, in O(n log n)."""
    from scipy.sparse import coo_array, csgraph  # Slow to import.

    _, first, inverse = np.unique(signatures["digest"], return_index=True, return_inverse=True)
    hashes, count = signatures["hash"][first], len(first)
    known = np.flatnonzero(hashes.any(1))
    edges = [np.zeros((2, 0), int)]
    for band in hashes[known].view("<u2").T:  # Near hashes agree in at least one band.
        order = known[np.lexsort((hashes[known, 0], band))]
        ordered = hashes[order]
        for offset in range(1, min(32, len(order))):
            bits = np.bitwise_count(ordered[offset:] ^ ordered[:-offset])
            near = np.flatnonzero(bits[:, 0] + bits[:, 1] <= _MAX_HAMMING_DISTANCE)
            edges.append(np.stack([order[near], order[near + offset]]))
    rows, columns = np.concatenate(edges, 1)
    graph = coo_array((np.ones(len(rows)), (rows, columns)), (count, count))
    groups = csgraph.connected_components(graph, directed=False)[1]
    is_too_large = np.bincount(groups)[groups] > _MAX_GROUP_SIZE
    return np.where(is_too_large, count + np.arange(count), groups)[inverse]


def match_signatures(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Returns the index of each query's first duplicate in `references`, or -1."""
    both = np.concatenate([references, queries])
    matches = np.full(len(queries), -1)
    for keys in (group_duplicates(both), both["digest"]):  # An exact match takes precedence.
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        found = first[inverse][len(references) :]
        matches = np.where(found < len(references), found, matches)
    return matches
