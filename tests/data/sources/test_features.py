"""Every container returns the named features that were stored with each image."""

import csv
import json
import tempfile
from pathlib import Path

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import write_images
from dataset_writers import encode_png, write_idx, write_tar
from hypothesis import given
from hypothesis import strategies as st

import vit_jax
from vit_jax import UserError
from vit_jax.data.sources import layouts
from vit_jax.data.sources.registry import open_dataset

IMAGES = np.broadcast_to(np.arange(20, dtype=np.uint8)[:, None, None, None], (20, 4, 4, 3))
FEATURES = {"age": "float", "box": "int", "caption": "text"}
ROWS = [
    {"Age": i / 4 - 1, "box": [i, 0, 3, 4], "caption": f"cat, no. {i}", "label": i // 10}
    for i in range(20)
]
COLUMNS = {key: [row[key] for row in ROWS] for key in ROWS[0]}


def write_table(file, rows, delimiter=","):
    rows = [{"path": f"images/{index}.png"} | row for index, row in enumerate(rows)]
    (file.parent / "images").mkdir(exist_ok=True)
    for index, row in enumerate(rows):
        (file.parent / row["path"]).write_bytes(encode_png(IMAGES[index]))
    with file.open("w", newline="", encoding="utf-8") as stream:
        if file.suffix == ".jsonl":
            stream.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            csv.writer(stream, delimiter=delimiter).writerows([rows[0], *map(dict.values, rows)])
    return file


def write_container(root, container):
    file = root / f"data.{container}"
    table = pa.table({"image": list(map(encode_png, IMAGES))} | COLUMNS)
    if container == "parquet":
        pq.write_table(table, file)
    elif container == "arrow":
        with pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
    elif container == "npz":
        np.savez(file, x_train=IMAGES, **{f"{key}_train": x for key, x in COLUMNS.items()})
    elif container == "tar":
        members = {f"{i}.json": json.dumps(row).encode() for i, row in enumerate(ROWS)}
        write_tar(file, members | {f"{i}.png": encode_png(image) for i, image in enumerate(IMAGES)})
    elif container == "packed":
        vit_jax.pack(write_container(root, "csv"), file, features=list(FEATURES))
    else:
        write_table(file, ROWS, "\t" if container == "tsv" else ",")
    return file


def open_unlabeled(source, **features):
    return open_dataset(str(source), features=features, with_labels=False)


def get_image_index(example):
    return int(vit_jax.read_image(example["image"])[0, 0, 0])


def read_values(dataset, name):
    return [x[name] for x in sorted(dataset.select("all"), key=get_image_index)]


@pytest.mark.parametrize("with_labels", [True, False])
@pytest.mark.parametrize(
    "container", ["csv", "tsv", "jsonl", "parquet", "arrow", "npz", "tar", "packed"]
)
def test_features_stay_with_their_images(tmp_path, container, with_labels):
    source = write_container(tmp_path, container)
    fingerprint = open_dataset(str(source)).fingerprint
    dataset = open_dataset(str(source), features=FEATURES, with_labels=with_labels)
    assert dataset.class_names == (("0", "1") if with_labels else ())
    examples = list(cloudpickle.loads(cloudpickle.dumps(dataset.select("train"))))
    indices = list(map(get_image_index, examples))
    assert sorted(indices) == list(range(20))
    assert {index // 10 for index in indices[:6]} == {0, 1}
    for index, example in zip(indices, examples, strict=True):
        row = ROWS[index]
        assert example.keys() == {"image", *FEATURES, *["label"] * with_labels}
        assert (type(example["age"]), example["age"]) == (np.float32, row["Age"])
        assert (example["box"].dtype, example["box"].tolist()) == (np.int32, row["box"])
        assert (type(example["caption"]), example["caption"]) == (str, row["caption"])
        assert example.get("label", row["label"]) == row["label"]
    assert open_dataset(str(source)).fingerprint == fingerprint != dataset.fingerprint
    with pytest.raises(UserError, match=r"no feature 'height'\. It has .*box"):
        open_unlabeled(source, height="float")
    with pytest.raises(UserError, match=r"column 'caption': expected a number"):
        open_unlabeled(source, caption="float")


@given(
    values=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=5),
    caption=st.text("ab ,;|\t\"'é", max_size=8),
    heading=st.sampled_from(["label", "LABEL", "Label"]),
    dialect=st.sampled_from([("csv", ",", "."), ("csv", ";", ","), ("tsv", "\t", ","), None]),
)
def test_tables_round_trip_float32_values_and_text(values, caption, heading, dialect):
    values, caption = [0.25, *values], f"a{caption}b"
    suffix, delimiter, decimal_mark = dialect or ("jsonl", None, None)
    cells = [repr(x).replace(".", decimal_mark) for x in values] if dialect else values
    with tempfile.TemporaryDirectory() as directory:
        rows = [{heading: cell, "caption": caption} for cell in cells]
        write_table(Path(directory, f"data.{suffix}"), rows, delimiter)
        dataset = open_unlabeled(directory, label="float", caption="text")
        assert read_values(dataset, "label") == values
        assert set(read_values(dataset, "caption")) == {caption}


@pytest.mark.parametrize(
    ("cell", "feature_type", "message"),
    [
        ("", "float", "missing"),
        ("", "text", "missing"),
        ("NaN", "float", "missing"),
        ("old", "float", "expected a number"),
        ("[1, [2]]", "float", "expected a number"),
        ("inf", "float", "finite"),
        ("1e39", "float", "finite"),
        ("[1, null]", "float", "finite"),
        ("1.5", "int", "integer"),
        ("1,234", "float", "ambiguous"),
    ],
)
def test_an_invalid_value_is_reported_with_its_location(tmp_path, cell, feature_type, message):
    table = write_table(tmp_path / "a.csv", [{"age": 1}, {"age": cell}], ";")
    with pytest.raises(UserError, match=rf"a\.csv, line 3, column 'age': .*{message}"):
        open_unlabeled(table, age=feature_type)


def test_a_misspelled_feature_gets_a_suggestion(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'caption'"):
        open_unlabeled(write_container(tmp_path, "csv"), captoin="text")


def test_sources_without_named_features_raise(tmp_path):
    write_idx(tmp_path, {"train": (IMAGES[..., 0], np.zeros(20))})
    for source in ("digits", write_images(tmp_path / "classes", {"a": 1, "b": 1}), tmp_path):
        with pytest.raises(UserError, match="no feature 'age': it has only"):
            open_unlabeled(source, age="float")


def test_a_test_table_without_values_and_a_sample_submission_are_skipped(tmp_path, capsys):
    write_images(tmp_path, {"a": 1, "b": 1})
    write_table(tmp_path / "sample_submission.csv", [{"age": 0}])
    with pytest.raises(UserError, match="no feature 'age'"):
        open_unlabeled(tmp_path, age="float")
    write_table(tmp_path / "train.csv", [{"age": -1}, {"age": 2.5}])
    write_table(tmp_path / "test.csv", [{"width": 4}])
    dataset = open_unlabeled(tmp_path, age="float")
    assert (list(dataset.splits), read_values(dataset, "age")) == (["train"], [-1, 2.5])
    assert "Skipping the test split" in capsys.readouterr().err


def test_the_fingerprint_depends_on_feature_values(tmp_path):
    fingerprints = [
        open_unlabeled(write_table(tmp_path / "a.csv", [{"age": x}]), age="float").fingerprint
        for x in (1, 1, 2)
    ]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_packing_without_a_label_column_keeps_values_and_order(tmp_path):
    rows = [{"target": i - 1, "zip": f"0{i}", "split": "train"} for i in range(8)]
    table = write_table(tmp_path / "a.csv", rows)
    vit_jax.pack(table, tmp_path / "packed", features=["target", "zip"])
    source, packed = (
        [(x["target"], x["zip"]) for x in open_unlabeled(y, target="int", zip="text").select("all")]
        for y in (table, tmp_path / "packed")
    )
    assert packed == source
    assert sorted(packed) == [(row["target"], row["zip"]) for row in rows]
    with pytest.raises(UserError, match="no class labels, only the features target, zip"):
        open_dataset(str(tmp_path / "packed"))


def test_the_pack_command_writes_format_1_unless_features_are_given(tmp_path, cli):
    table = write_container(tmp_path, "csv")
    cli("pack", table, tmp_path / "1")
    cli("pack", table, tmp_path / "2", "--features", "age,box")
    first, second = (json.loads((tmp_path / x / "packed.json").read_text()) for x in "12")
    assert (first["vit_jax_format"], "features" in first) == (1, False)
    assert (second["vit_jax_format"], second["features"]) == (2, ["age", "box"])


def test_a_table_is_parsed_once(tmp_path, monkeypatch):
    parsed_files, parse_table = [], layouts.parse_table
    monkeypatch.setattr(layouts, "parse_table", lambda x: parsed_files.append(x) or parse_table(x))
    table = write_table(tmp_path / "metadata.csv", [{"label": "a"}, {"label": "b"}])
    assert open_dataset(str(tmp_path)).class_names == ("a", "b")
    assert parsed_files == [table]
