"""Reads Parquet and Arrow files as Hugging Face's datasets library writes them."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vit_jax.data.codecs.images import EncodedImage
from vit_jax.data.sources.features import FeatureRequest, RawFeatures
from vit_jax.data.sources.file_cache import load_index, read_span
from vit_jax.data.sources.label_values import NoClassLabelsError, decode_indicator_vectors
from vit_jax.data.sources.shards import Shard
from vit_jax.data.split_names import get_file_split
from vit_jax.errors import UserError, format_truncated_list, summarize_error

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
_IMAGE_CACHE_FILE = "images"


def read_parquet(file: Path, request: FeatureRequest) -> Iterator[Shard]:
    with (
        _report_arrow_errors(file),
        pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20) as table,
    ):
        yield _create_shard(
            file, table.schema_arrow, lambda x: table.iter_batches(64, columns=[x]), request
        )


def read_arrow(file: Path, request: FeatureRequest) -> Iterator[Shard]:
    """Reads one of the Arrow streams that `save_to_disk` writes."""
    with _report_arrow_errors(file), pa.memory_map(str(file)) as source:
        table = pa.ipc.open_stream(source).read_all()
        yield _create_shard(file, table.schema, lambda x: table.select([x]).to_batches(64), request)


@contextlib.contextmanager
def _report_arrow_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {file}: {summarize_error(error)}") from error


def _create_shard(
    file: Path,
    schema: pa.Schema,
    read_batches: Callable[[str], Iterable[pa.RecordBatch]],
    request: FeatureRequest,
) -> Shard:
    def read_column(name: str) -> Iterator[Any]:
        return (value for batch in read_batches(name) for value in batch.column(0).to_pylist())

    feature_columns = request.match_keys(schema.names)
    image_column, label_column = _find_columns(file, schema, request)
    directory, index = load_index(
        file, lambda output: _extract_images(file, read_column(image_column), output)
    )
    spans = index["spans"]
    labels: Sequence = list(read_column(label_column)) if label_column else [None] * len(spans)
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(label_column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    if any(isinstance(label, list) for label in labels):
        labels = decode_indicator_vectors([tuple(label or ()) for label in labels])

    def read_image(row: int) -> EncodedImage:
        return EncodedImage(f"{file}[{row}]", read_span(directory / _IMAGE_CACHE_FILE, *spans[row]))

    columns = {name: list(read_column(column)) for name, column in feature_columns.items()}
    features = RawFeatures(str(file), schema.names, columns, lambda row: f"{file}[{row}]")
    fingerprint, class_names = f"{file.name} {file.stat().st_size}", feature.get("names", ())
    return Shard(get_file_split(file), read_image, labels, fingerprint, class_names, features)


def _find_columns(file: Path, schema: pa.Schema, request: FeatureRequest) -> tuple[str, str | None]:
    """Returns the image column, and the label column if labels are requested."""

    def is_file_type(data_type: Any) -> bool:
        is_struct = pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0
        return is_struct or pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)

    images = [field.name for field in schema if is_file_type(field.type)]
    if not (len(images) == 1 or "image" in images):
        raise UserError(
            f"{file} needs a column 'image', but has {format_truncated_list(schema.names)}."
        )
    image_column = "image" if "image" in images else images[0]
    if not request.with_labels:
        return image_column, None
    feature_columns = request.match_keys(schema.names).values()
    candidates = [name for name in schema.names if name not in feature_columns]
    labels = [x for expected in _LABEL_COLUMNS for x in candidates if x.lower() == expected]
    if not labels:
        raise NoClassLabelsError(
            f"{file} needs a column 'label', but has {format_truncated_list(schema.names)}."
        )
    return image_column, labels[0]


def _extract_images(file: Path, values: Iterable[Any], directory: Path) -> dict[str, list]:
    """Copies the images to a flat file, since Parquet can only read whole row groups."""
    spans: list[tuple[int, int]] = []
    with (directory / _IMAGE_CACHE_FILE).open("wb") as output:
        for value in values:
            if not (content := value["bytes"] if isinstance(value, dict) else value):
                raise UserError(f"{file}[{len(spans)}] contains no image, or only its path.")
            spans.append((output.tell(), output.write(content)))
    return {"spans": spans}
