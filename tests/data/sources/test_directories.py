import numpy as np
import pytest
from builders import write_images
from hypothesis import given
from hypothesis import strategies as st

from vit_jax import UserError
from vit_jax.data.dataset import Dataset, Split
from vit_jax.data.labels import load_imagenet_ids, match_classes
from vit_jax.data.sources.registry import open_dataset


def get_labels(split):
    return sorted(example["label"] for example in split)


def test_labels_are_matched_by_name_when_a_split_lacks_a_class(tmp_path):
    counts = {"train/a": 1, "train/b": 1, "train/c": 1, "test/b": 1, "test/c": 1, "val/c": 1}
    data = open_dataset(str(write_images(tmp_path, counts | {"val/a": 0})))
    assert (get_labels(data.select("test")), get_labels(data.select("val"))) == ([1, 2], [2])


def test_a_class_missing_from_the_train_split_raises(tmp_path):
    write_images(tmp_path, {"train/a": 1, "train/zebra": 0, "test/zebra": 1})
    with pytest.raises(UserError, match="'zebra'"):
        open_dataset(str(tmp_path))


def test_hidden_and_non_image_files_are_ignored(tmp_path):
    write_images(
        tmp_path, {"a": 2, "b": 2, ".ipynb_checkpoints": 1, "__MACOSX/a": 1, "a/.cache": 1}
    )
    for name in ("a/._0.jpg", "a/Thumbs.db", "b/.DS_Store", "README.md", "b/README"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "a/0.png").rename(tmp_path / "a/0.JPG")
    (tmp_path / "b/0.png").rename(tmp_path / "b/0.jpeg")
    data = open_dataset(str(tmp_path))
    assert (data.class_names, get_labels(data.select("all"))) == (("a", "b"), [0, 0, 1, 1])


@pytest.mark.parametrize("name", ["val", "valid", "Validation"])
def test_split_directory_synonyms_are_recognized(tmp_path, name):
    data = open_dataset(str(write_images(tmp_path, {"Train/a": 3, f"{name}/a": 2, "Test/a": 1})))
    splits = ("train", data.validation_split, data.test_split, name)
    assert [len(data.select(split)) for split in splits] == [3, 2, 1, 2]


def test_the_test_split_is_never_also_the_validation_split(tmp_path):
    data = open_dataset(str(write_images(tmp_path, {"train/a": 3, "val/a": 2})))
    assert (data.validation_split, data.test_split) == (None, "validation")


def test_a_class_may_be_called_train(tmp_path):
    data = open_dataset(str(write_images(tmp_path, {"bus": 1, "train": 1})))
    assert data.class_names == ("bus", "train")


def test_numbered_classes_are_in_numerical_order(tmp_path):
    data = open_dataset(str(write_images(tmp_path, {"10": 1, "2": 1, "1": 1})))
    assert data.class_names == ("1", "2", "10")


def test_a_percentage_slice_of_class_directories_is_stratified(tmp_path):
    data = open_dataset(str(write_images(tmp_path, {"a": 40, "b": 20, "c": 1})))
    assert np.bincount(get_labels(data.select("train[:50%]"))).tolist() == [19, 10, 1]


@given(size=st.integers(100, 5000), percentage=st.integers(1, 99))
def test_complementary_slices_partition_a_split(size, percentage):
    data = Dataset("x", (), {"train": Split(size, lambda index: {"image": "", "label": index})}, "")
    joined = data.select(f"train[:{percentage}%] + train[{percentage}%:]")
    assert [example["label"] for example in joined] == list(range(size))


@pytest.mark.parametrize(
    ("counts", "split", "message"),
    [
        ({}, "train", "no images in class directories"),
        ({".": 3}, "train", "no images in class directories"),
        ({"a": 1, ".": 1}, "train", r"0\.png is in no class directory"),
        ({"train": 2, "test": 2}, "train", "no class directories"),
        ({"val/a": 1, "valid/a": 1}, "val", "same split"),
        ({"train/a": 1, "test/a": 1}, "tset", "Did you mean 'test'"),
        ({"a": 5}, "train[:1%]", "has no images"),
        ({"a": 5}, "train[:150%]", "cannot be sliced at 150%"),
        ({"a": 5}, "train[5]", "Cannot parse the split"),
    ],
)
def test_an_invalid_layout_or_split_expression_raises(tmp_path, counts, split, message):
    with pytest.raises(UserError, match=message):
        open_dataset(str(write_images(tmp_path, counts))).select(split)


def test_classes_match_a_models_by_index_wordnet_id_or_name():
    names = ["tench, Tinca tinca", "goldfish, Carassius auratus", "great white shark, man-eater"]
    names += ["crane", "crane", *(f"thing {index}" for index in range(995))]
    assert load_imagenet_ids()[:2] == ("n01440764", "n01443537")
    class_names = ["010", "2", "n01443537", "Great_White_Shark", "tench", "man-eater"]
    assert match_classes(class_names, names) == [10, 2, 1, 2, 0, 2]
    with pytest.raises(UserError, match="no class 'unicorn'"):
        match_classes(["unicorn"], names)
    with pytest.raises(UserError, match=r"classes \[3, 4\]"):
        match_classes(["crane"], names)


def test_a_number_is_a_name_where_the_models_classes_are_numbers():
    assert match_classes(["1", "3"], ["1", "2", "3"]) == [0, 2]
    with pytest.raises(UserError, match="no class '0'"):
        match_classes(["0"], ["1", "2", "3"])
