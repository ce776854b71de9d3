"""Common dataset layouts yield their own labels and splits, or raise UserError."""

import json
import shutil
import tempfile
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import write_images
from dataset_writers import encode_png, write_tar
from hypothesis import given, settings
from hypothesis import strategies as st

from vit_jax import UserError
from vit_jax.data.sources.registry import open_dataset
from vit_jax.training.splitting import create_splits

IMAGE = encode_png(np.zeros((4, 4, 3), np.uint8))
SPLIT_DIRECTORIES = [
    ("train", "val", "test"),
    ("Training", "DEV", "Eval"),
    ("training_set", "validation_set", "test_set"),
    ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
    ("TrainSet", "ValSet", "TestSet"),
    ("traindata", "devdata", "testdata"),
    ("train/train", "valid/valid", "test/test"),
    ("archive/Train", "archive/Valid", "archive/Test"),
]


def write_files(root, files):
    """`files` maps paths to text, or to None for an image."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(IMAGE if content is None else content.encode())
    return root


def read_examples(source):
    """Returns each example's file stem, split and class names."""
    data = open_dataset(str(source))
    names = np.array(data.class_names)
    return sorted(
        (Path(str(getattr(x["image"], "name", x["image"]))).stem, name, names[x["label"]].tolist())
        for name, split in data.splits.items()
        for x in split
    )


def create_layout(layout, examples, directories, delimiter, has_suffix):
    """Returns the files of one layout of `examples`, which are (stem, split, class) triples."""
    by_split = dict(zip(("train", "validation", "test"), directories, strict=True))
    if layout == "directories":
        return {f"{by_split[split]}/{label}/{stem}.png": None for stem, split, label in examples}
    files, tables = {}, {}
    for stem, split, label in examples:
        name, prefix = stem + ".png" * has_suffix, by_split[split].split("/")[-1].lower()
        if layout == "kaggle":
            image, table, row = (
                f"{prefix}_images",
                f"{prefix}.csv",
                {"image_id": name, "label": label},
            )
        elif layout == "split column":
            image, table, row = "images", "data.csv", {"ID": name, "Class": label, "Usage": split}
        else:
            image, table = f"{split}/batch{int(stem) % 2}", f"{split}/metadata.{layout}"
            row = {"file_name": f"batch{int(stem) % 2}/{name}", "label": label}
        files[f"{image}/{stem}.png"] = None
        tables.setdefault(table, []).append(row)
    for name, rows in tables.items():
        lines = [delimiter.join(rows[0]), *(delimiter.join(row.values()) for row in rows)]
        files[name] = "\n".join(map(json.dumps, rows) if layout == "jsonl" else lines)
    return files | {"sample_submission.csv": "image_id,label\n0.png,dummy\n"}


@settings(max_examples=150)
@given(
    layout=st.sampled_from(["directories", "kaggle", "split column", "csv", "jsonl"]),
    directories=st.sampled_from(SPLIT_DIRECTORIES),
    delimiter=st.sampled_from(",;\t"),
    has_suffix=st.booleans(),
    classes=st.lists(
        st.sampled_from(["cat", "Dog", "test tube", "bullet_train", "train", "7", "Größe"]),
        min_size=2,
        unique=True,
    ),
    held_out=st.lists(st.sampled_from(["validation", "test"]), min_size=1, unique=True),
    has_case_conflict=st.booleans(),
)
def test_generated_layouts_round_trip_labels_and_splits(
    layout, directories, delimiter, has_suffix, classes, held_out, has_case_conflict
):
    classes = classes + ["fox", "Fox"] * has_case_conflict
    pairs = [(split, label) for split in ("train", "train", *held_out) for label in classes]
    examples = sorted((str(index), *pair) for index, pair in enumerate(pairs))
    with tempfile.TemporaryDirectory() as directory:
        files = create_layout(layout, examples, directories, delimiter, has_suffix)
        root = write_files(Path(directory, "data"), files)
        if has_case_conflict:
            with pytest.raises(UserError, match="both 'Fox' and 'fox'"):
                read_examples(root)
        else:
            assert read_examples(root) == examples


@settings(max_examples=20)
@given(is_table=st.booleans(), copied_indices=st.lists(st.integers(0, 11), max_size=12))
def test_generated_duplicates_never_cross_automatic_splits(is_table, copied_indices):
    with tempfile.TemporaryDirectory() as directory:
        root = write_images(Path(directory), {"a": 12, "b": 12})
        for number, index in enumerate(copied_indices):
            shutil.copy(root / f"a/{index}.png", root / f"a/{index} ({number}).png")
        rows = [f"{x.relative_to(root)},{x.parent.name}" for x in root.glob("*/*")]
        source = root / "table.csv" if is_table else root
        write_files(root, {"table.csv": "\n".join(["path,label", *rows])} if is_table else {})
        data, _ = create_splits(open_dataset(str(source)), None)
        contents = [
            {Path(x["image"]).read_bytes() for x in split} for split in data.splits.values()
        ]
        assert all(contents)
        assert sum(map(len, contents)) == len(set().union(*contents)) == 24
        assert sum(map(len, data.splits.values())) == len(rows)


def test_classes_with_split_words_stay_classes(tmp_path):
    names = ["bullet_train", "cat", "test tube"]
    write_files(tmp_path, {f"{name}/{index}.png": None for index, name in enumerate(names)})
    assert read_examples(tmp_path) == [(str(i), "train", name) for i, name in enumerate(names)]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("id,a,b\n0,1.0,0.0\n1,0.0,1.0\n2,True,False", ["a", "b", "a"]),
        ("""id,labels\n0,['a']\n1,"['a', 'b c']"\n2,[]""", [["a"], ["a", "b c"], []]),
        ("id,tags\n0,a\n1,a b\n2,b", [["a"], ["a", "b"], ["b"]]),
        ('id,labels\n0,"[1, 0, 0]"\n1,"[0, 1, 1]"\n2,"[0, 0, 0]"', [["0"], ["1", "2"], []]),
        ("id,labels\n0,a|b\n1,NA\n2,b", [["a", "b"], ["b"]]),
        ("""id,labels\n0,"['a', 'b']"\n1,nan\n2,['b']""", [["a", "b"], ["b"]]),
        ("id,label\n0,1\n1,1.0\n2,2", ["1", "1", "2"]),
        (f"id,label\n0,é\n1,{unicodedata.normalize('NFD', 'é')}\n2,b", ["é", "é", "b"]),
        *((f"id,label\n0,0\n1,1\n2,{x}", ["0", "1"]) for x in ("-1", "NA", "#N/A", "nan")),
    ],
)
def test_label_cells_are_normalized(tmp_path, capsys, table, expected):
    write_files(tmp_path, {f"images/{index}.png": None for index in range(3)} | {"a.csv": table})
    assert [label for _, _, label in read_examples(tmp_path)] == expected
    assert ("Skipping 1 train images" in capsys.readouterr().err) == (len(expected) == 2)


@pytest.mark.parametrize(
    ("name", "table", "held_out"),
    [
        ("a.csv", "id,label,is_valid\n0,a,False\n1,b,False\n2,a,True", "validation"),
        ("a.csv", "id,label,partition\n0,a,train\n1,b,train\n2,a,test", "test"),
        ("a.csv", "id,label,Usage\n0,a,Training\n1,b,Training\n2,a,PrivateTest", "test"),
        ("train_test_split.csv", "path,phase\na/0.png,train\nb/1.png,train\na/2.png,test", "test"),
    ],
)
def test_a_tables_splits_apply_to_class_directories(tmp_path, name, table, held_out):
    write_files(tmp_path, {"a/0.png": None, "b/1.png": None, "a/2.png": None, name: table})
    assert read_examples(tmp_path) == [
        ("0", "train", "a"),
        ("1", "train", "b"),
        ("2", held_out, "a"),
    ]


def test_json_lines_values_are_stripped_like_csv_cells(tmp_path):
    table = '{"file_name": "0.png", "label": " a "}\r\n\r\n{"file_name": "1.png", "label": "a"}'
    write_files(tmp_path, {"0.png": None, "1.png": None, "metadata.jsonl": table})
    assert read_examples(tmp_path) == [("0", "train", "a"), ("1", "train", "a")]


@pytest.mark.parametrize("directory", ["train_images", "seg_train/seg_train"])
def test_a_training_directory_needs_no_counterpart(tmp_path, directory):
    paths = [f"{directory}/a/0.png", f"{directory}/b/1.png", "seg_pred/seg_pred/2.png"]
    write_files(tmp_path, dict.fromkeys(paths))
    assert read_examples(tmp_path) == [("0", "train", "a"), ("1", "train", "b")]


@pytest.mark.parametrize("shape", [(2**70,), (2**40, 2**40, 3), (10**12, 4, 4)])
def test_an_npz_member_with_an_oversized_shape_is_rejected(tmp_path, shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name in ("images.npy", "labels.npy"):
            with archive.open(name, "w") as member:
                np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(UserError, match=r"Cannot read .*a\.npz"):
        open_dataset(str(tmp_path / "a.npz"))


def test_unnamed_tables_are_not_merged_into_the_train_split(tmp_path):
    files = {f"images/{index}.png": None for index in range(4)} | {"test.csv": "id\n3"}
    files |= {"train.csv": "id,label\n0,a\n1,b", "labels.csv": "id,label\n2,a"}
    assert read_examples(write_files(tmp_path, files)) == [("0", "train", "a"), ("1", "train", "b")]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a/0.png": None, "a/1.png": None, "t.csv": "id,label\n0,0.25\n1,3.5"}, "regression task"),
        ({"a/0.png": None, "b/1.png": None, "t.csv": "id,label\n0,x\n1,y"}, "other labels"),
        ({"a/0.png": None, "b/0.png": None, "labels.csv": "id,label\n0,x"}, "matches a/0.png, b/0"),
        ({"0.png": None, "t.csv": "id,labels\n0,a b\n0,a\n0,b"}, "one class or several"),
        ({"0.png": None, "train_test.csv": "id,label\n0,a"}, "mentions the splits"),
        ({"a/train/0.png": None, "a/test/1.png": None, "b/2.png": None}, "contains the splits"),
        ({"0.png": None, "1.png": None, "t.csv": "id,label\n0,.25\n1,+3.5"}, "regression task"),
        ({"0.png": None, "1.png": None, "t.csv": "id;label\n0;0,25\n1;3,5"}, "regression task"),
        ({"0.png": None, "metadata.csv": "file_name,text\n0.png,a red cat"}, "which column"),
        ({"a/0.png": None, "b/1.png": None, "metadata.csv": "id,width\n0,4\n1,8"}, "other labels"),
        ({"Cat/0.png": None, "cat/1.png": None}, "both 'Cat' and 'cat'"),
        ({"train_images/0.png": None, "test_images/1.png": None}, "no class directories"),
        (
            {"0.png": None, "a.csv": "id,label\n0,a", "holdout.csv": "id,label\n0,a"},
            "name no split",
        ),
        ({"0.png": None, "a.jsonl": '{"id": "0"}\n{"id": 1,}'}, "line 2: expected one"),
        ({"train.tar": "", "extra.tar": ""}, "extra.tar does not"),
    ],
)
def test_ambiguous_layouts_are_rejected_with_the_cause(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        open_dataset(str(write_files(tmp_path, files)))


def test_workdirs_are_not_classes_and_skipped_files_are_counted(tmp_path, capsys):
    files = {"a/0.png": None, "b/1.png": None, "b/2.CR2": "", "b/3": "", "runs/x/batch.png": None}
    write_files(tmp_path, files | {"runs/x/run.json": '{"vit_jax_format": 1}'})
    assert read_examples(tmp_path) == [("0", "train", "a"), ("1", "train", "b")]
    assert "Skipping 2 files" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["cls", "txt"])
def test_tar_keys_may_contain_dots(tmp_path, suffix):
    members = {f"{i}.v2.{x}": y for i in (0, 1) for x, y in (("png", IMAGE), (suffix, b"%d" % i))}
    assert open_dataset(str(write_tar(tmp_path / "a.tar", members))).class_names == ("0", "1")


def test_tar_captions_are_not_classes(tmp_path):
    with pytest.raises(UserError, match="has no label"):
        open_dataset(str(write_tar(tmp_path / "a.tar", {"0.png": IMAGE, "0.txt": b"a red cat"})))


def test_split_directories_inside_a_tar_define_splits(tmp_path):
    members = dict.fromkeys(["train/a/0.png", "train/b/1.png", "test/a/2.png"], IMAGE)
    expected = [("0", "train", "a"), ("1", "train", "b"), ("2", "test", "a")]
    assert read_examples(write_tar(tmp_path / "a.tar", members)) == expected


def test_parquet_split_names_and_indicator_vectors(tmp_path):
    table = pa.table({"image": [IMAGE] * 2, "labels": [[1, 0, 0], [0, 1, 1]]})
    for name in ("partial-train/0000", "partial-test/0000", "data/dev-0000"):
        (tmp_path / name).parent.mkdir()
        pq.write_table(table, tmp_path / f"{name}.parquet")
    assert sorted(x[1:] for x in read_examples(tmp_path)) == [
        (split, labels)
        for split in ("test", "train", "validation")
        for labels in (["0"], ["1", "2"])
    ]


@pytest.mark.peers
@pytest.mark.parametrize("layout", ["directories", "csv", "jsonl"])
def test_hugging_face_layouts_match_the_datasets_library(tmp_path, layout):
    import datasets

    splits = ("train", "train", "validation", "test")
    examples = [(str(i), splits[i // 2], "ab"[i % 2]) for i in range(8)]
    files = create_layout(layout, examples, ("train", "dev", "eval"), ",", True)
    files.pop("sample_submission.csv", None)
    root = write_files(tmp_path / "data", files)
    loaded = datasets.load_dataset("imagefolder", data_dir=root, cache_dir=tmp_path / "cache")
    loaded.save_to_disk(tmp_path / "saved")
    expected = sorted(
        (name, split.features["label"].int2str(label) if layout == "directories" else label)
        for name, split in loaded.items()
        for label in split["label"]
    )
    for source in root, tmp_path / "saved":
        assert sorted(x[1:] for x in read_examples(source)) == expected
