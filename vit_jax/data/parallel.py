"""A threaded map over example indices, with a progress bar."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from vit_jax import console

_CHUNK_SIZE = 256


def map_indices[T](
    function: Callable[[int], T], count: int, description: str, thread_count: int
) -> list[T]:
    """Returns `function(index)` for each index below `count`, in order."""

    def map_chunk(start: int) -> list[T]:
        return [function(index) for index in range(start, min(start + _CHUNK_SIZE, count))]

    starts = range(0, count, _CHUNK_SIZE)
    with ThreadPoolExecutor(thread_count) as pool:
        chunks = console.track_progress(pool.map(map_chunk, starts), description, len(starts))
        return [result for chunk in chunks for result in chunk]
