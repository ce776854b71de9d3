"""Random access to TFRecord files, through an index of their records."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from vit_jax import console
from vit_jax.data.sources.file_cache import create_shard_locator, load_index, read_span
from vit_jax.errors import UserError

# A record is its length in 8 bytes, a 4-byte CRC, its content, and another 4-byte CRC.
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def open_records(files: Sequence[str], expected_count: int) -> Callable[[int], bytes]:
    if "://" in files[0]:
        raise UserError(f"TFRecord files must be local or mounted, and {files[0]} is not.")
    tracked_files = console.track_progress(files, "Indexing", len(files))
    spans = [
        load_index(file, functools.partial(_scan_records, file))[1]["spans"]
        for file in tracked_files
    ]
    if (record_count := sum(map(len, spans))) != expected_count:
        raise UserError(
            f"The shards beside {files[0]} have {record_count:,} records, not {expected_count:,}."
        )
    locate_row = create_shard_locator([len(x) for x in spans])

    def read_record(index: int) -> bytes:
        shard, row = locate_row(index)
        return read_span(files[shard], *spans[shard][row])

    return read_record


def _scan_records(file: str, _: Path) -> dict[str, list]:
    spans, offset, size = [], 0, os.path.getsize(file)
    with open(file, "rb", buffering=0) as stream:
        while offset < size:
            stream.seek(offset)
            start, length = (
                offset + _LENGTH_BYTES + _CHECKSUM_BYTES,
                int.from_bytes(stream.read(_LENGTH_BYTES), "little"),
            )
            spans.append((start, length))
            offset = start + length + _CHECKSUM_BYTES
    if offset != size:
        raise UserError(f"{file} is truncated, or is not an uncompressed TFRecord file.")
    return {"spans": spans}
