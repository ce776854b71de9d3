"""Data loaders for training and evaluation."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grain
import numpy as np
import psutil

from vit_jax.data.dataset import Example, Split
from vit_jax.data.transforms.transform import Transform
from vit_jax.data.workers import get_default_worker_count, prefetch_batches
from vit_jax.errors import UserError

Batch = dict[str, Any]
Batches = contextlib.AbstractContextManager[Iterator[Batch]]

# Workers load a batch in chunks, so that memory does not scale with workers times batch size.
_CHUNK_SIZE = 32
_STREAM_STRIDE = 0x9E3779B97F4A7C15F39CC0605CEDC835  # Period / golden ratio, as in `PCG64.jumped`.
_MIN_GRAIN_SHUFFLE_SIZE = 2**16  # Grain shuffles in O(1) memory, but slowly below this size.
_COLLATION_HINT = "Pad or encode it in the task's transform."


def create_training_loader(
    split: Split,
    get_transform: Callable[[int], Transform],
    *,
    batch_size: int,
    seed: int,
    steps: range,
    shard_batch: Callable[[Batch], Batch],
    local_indices: range | None = None,
    repeats: int = 1,
    balanced_labels: np.ndarray | None = None,
    workers: int | None = None,
) -> Batches:
    """Creates a loader whose rows depend only on the seed, the step and the row index.

    Args:
        split: The examples, which are reshuffled in each epoch.
        get_transform: Returns the transform of a step.
        batch_size: The global batch size.
        seed: Seeds the order and the transform's generators.
        steps: The steps to load.
        shard_batch: Transfers a host batch to the devices.
        local_indices: The rows of each batch that this host loads. Defaults to all.
        repeats: Repeated augmentation: the number of copies of each example in a batch.
        balanced_labels: If set, each example's class, and every class is sampled equally often.
        workers: The number of threads or processes, which does not affect the batches.

    Returns:
        A context manager for an iterator of batches, with every key that the transform returns.
    """
    if balanced_labels is None:
        get_index = _create_sampler(len(split), seed)
    else:
        get_index = _create_balanced_sampler(balanced_labels, seed)
    unique_count = math.ceil(batch_size / repeats)

    def load_rows(step: int, rows: range) -> Batch:
        # Copies are not adjacent, so that mixup does not pair an image with itself.
        examples = [split[get_index(step * unique_count + row % unique_count)] for row in rows]
        generators = _iterate_generators(seed, step, rows)
        return stack_examples(map(get_transform(step), examples, generators), len(rows))

    return _create_loader(
        load_rows, steps, local_indices or range(batch_size), shard_batch, workers
    )


def create_evaluation_loader(
    split: Split,
    transform: Transform,
    *,
    batch_size: int,
    shard_batch: Callable[[Batch], Batch],
    local_indices: range | None = None,
    workers: int | None = None,
) -> Batches:
    """Creates a loader of every example once, in order, padded with copies of the last.

    Args:
        split: The examples.
        transform: Receives a generator that depends only on the example's index.
        batch_size: The global batch size.
        shard_batch: Transfers a host batch to the devices.
        local_indices: The rows of each batch that this host loads. Defaults to all.
        workers: The number of threads or processes.

    Returns:
        A context manager for an iterator of batches, with every key that the transform returns,
        "example_mask" (False on padding rows) and "example_index".
    """

    def load_rows(step: int, rows: range) -> Batch:
        positions = step * batch_size + np.array(rows)
        indices = np.minimum(positions, len(split) - 1).astype(np.int32)
        unique_indices = list(dict.fromkeys(indices.tolist()))
        examples = (split[index] for index in unique_indices)
        generators = _iterate_generators(0, 0, unique_indices)
        chunk = stack_examples(map(transform, examples, generators), len(unique_indices))
        if len(unique_indices) < len(rows):
            chunk = {key: x.take(range(len(rows)), 0, mode="clip") for key, x in chunk.items()}
        return chunk | {"example_mask": positions < len(split), "example_index": indices}

    steps = range(math.ceil(len(split) / batch_size))
    return _create_loader(
        load_rows, steps, local_indices or range(batch_size), shard_batch, workers
    )


def require_batch_fits_memory(batch: int, row_count: int, image_bytes: int) -> None:
    """Raises UserError if this host's `row_count` images of a batch exceed its memory."""
    required_bytes = 2 * row_count * image_bytes  # The chunks and their concatenation.
    if required_bytes > (memory_bytes := psutil.virtual_memory().total):
        raise UserError(
            f"batch={batch} needs {required_bytes / 2**30:,.0f} GiB of host memory for its images, "
            f"and this machine has {memory_bytes / 2**30:,.0f} GiB. Lower batch."
        )


def _iterate_generators(seed: int, step: int, rows: Iterable[int]) -> Iterator[np.random.Generator]:
    """Yields one generator, advanced to each row's substream. That is faster than seeding one."""
    bit_generator = np.random.PCG64([seed, step])
    generator, initial_state = np.random.Generator(bit_generator), bit_generator.state
    for row in rows:
        bit_generator.state = initial_state
        bit_generator.advance(row * _STREAM_STRIDE % 2**128)
        yield generator


def _create_sampler(size: int, seed: int) -> Callable[[int], Any]:
    """Returns a map from stream position to example index, with a new permutation per epoch."""
    if size < _MIN_GRAIN_SHUFFLE_SIZE:
        return lambda position: _get_permutation(size, seed, position // size)[position % size]
    return grain.MapDataset.range(size).seed(seed).shuffle().repeat().__getitem__


def _create_balanced_sampler(labels: np.ndarray, seed: int) -> Callable[[int], int]:
    """Shuffles a virtual split, in which each class is repeated to the size of the largest."""
    order = np.argsort(labels, kind="stable")
    _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    get_virtual_index = _create_sampler(len(counts) * int(counts.max()), seed)

    def get_index(position: int) -> int:
        member, group = divmod(get_virtual_index(position), len(counts))
        return int(order[starts[group] + member % counts[group]])

    return get_index


@functools.lru_cache(maxsize=16)
def _get_permutation(size: int, seed: int, epoch: int) -> list[int]:
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[epoch]))
    return rng.permutation(size).tolist()


def stack_examples(examples: Iterable[Example], row_count: int) -> Batch:
    """Stacks each feature of `row_count` examples, as int32 or float32 if it has 64 bits."""
    # Each example is copied as soon as it is produced, so that the next can reuse its memory.
    chunk: Batch = {}
    for row, example in enumerate(examples):
        if row:
            _require_same_keys(chunk, example)
        for key, value in example.items():
            array = _convert_feature(key, value)
            if not row:
                chunk[key] = np.empty((row_count, *array.shape), array.dtype)
            elif array.shape != chunk[key].shape[1:]:
                raise _create_shape_error(key, chunk[key].shape[1:], array.shape)
            elif array.dtype != chunk[key].dtype:
                promoted = np.empty_like(chunk[key], np.result_type(chunk[key], array))
                promoted[:row] = chunk[key][:row]
                chunk[key] = promoted
            chunk[key][row] = array
    return {key: _cast_to_32_bits(key, values) for key, values in chunk.items()}


def _concatenate_chunks(chunks: list[Batch]) -> Batch:
    for chunk in chunks[1:]:
        _require_same_keys(chunks[0], chunk)
        for key, values in chunks[0].items():
            if chunk[key].shape[1:] != values.shape[1:]:
                raise _create_shape_error(key, values.shape[1:], chunk[key].shape[1:])
    return {
        key: _cast_to_32_bits(key, np.concatenate([chunk[key] for chunk in chunks]))
        for key in chunks[0]
    }


def _convert_feature(key: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UserError(f"The feature '{key}' is a ragged sequence. {_COLLATION_HINT}") from error
    if array.dtype.kind not in "biuf":
        raise UserError(
            f"The feature '{key}' is not numeric: its type is {type(value).__name__}. "
            f"{_COLLATION_HINT}"
        )
    return array


def _cast_to_32_bits(key: str, values: np.ndarray) -> np.ndarray:
    """Casts floats to float32, and 64-bit or per-example scalar integers to int32."""
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    if values.dtype.kind == "b" or (values.itemsize < 8 and values.ndim > 1):
        return values
    if ((result := values.astype(np.int32)) != values).any():
        raise UserError(f"The feature '{key}' overflows int32. Encode it in the task's transform.")
    return result


def _require_same_keys(expected: Batch, actual: Batch) -> None:
    if expected.keys() != actual.keys():
        key = min(expected.keys() ^ actual.keys())
        raise UserError(f"The feature '{key}' is missing from some examples. {_COLLATION_HINT}")


def _create_shape_error(key: str, expected: tuple[int, ...], actual: tuple[int, ...]) -> UserError:
    return UserError(
        f"The feature '{key}' has shape {expected} in one example and {actual} in another. "
        f"{_COLLATION_HINT}"
    )


def _create_loader(
    load_rows: Callable[[int, range], Batch],
    steps: range,
    rows: range,
    shard_batch: Callable[[Batch], Batch],
    workers: int | None,
) -> Batches:
    chunk_rows = [rows[start : start + _CHUNK_SIZE] for start in range(0, len(rows), _CHUNK_SIZE)]
    chunk_count = len(chunk_rows)

    def load_chunk(chunk_index: int) -> Batch:
        step, index_in_batch = divmod(chunk_index, chunk_count)
        return load_rows(step, chunk_rows[index_in_batch])

    return prefetch_batches(
        load_chunk,
        range(steps.start * chunk_count, steps.stop * chunk_count),
        chunk_count,
        lambda chunks: shard_batch(_concatenate_chunks(chunks)),
        workers or get_default_worker_count(len(steps) * len(rows)),
    )
