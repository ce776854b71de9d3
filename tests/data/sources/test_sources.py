import json

import cloudpickle
import dataset_writers
import numpy as np
import pytest
from builders import create_tiny_config, write_images
from dataset_writers import encode_png, get_expected_contents, read_contents, write_tar
from sklearn.metrics import average_precision_score

import vit_jax
from vit_jax import UserError
from vit_jax.data.sources.registry import open_dataset

CONTAINERS = ["directories", "csv", "tars", "parquet", "npz", "idx", "packed"]
PIXELS = np.zeros((4, 4, 3), np.uint8)


def create_arrays(count, seed):
    labels = np.arange(count) * 3 // count  # Sorted by class.
    noise = np.random.default_rng(seed).integers(50, size=(count, 8, 8, 3))
    return (noise + 100 * labels[:, None, None, None]).astype(np.uint8), labels


SPLITS = {"train": create_arrays(30, 0), "test": create_arrays(9, 1)}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_format_round_trips_stratifies_slices_and_trains(tmp_path, container):
    source = getattr(dataset_writers, f"write_{container}")(tmp_path, SPLITS)
    for _ in range(2):  # The second time, from the cached index.
        for split, arrays in SPLITS.items():
            assert read_contents(source, split) == get_expected_contents(*arrays)
    assert sorted(label for _, label in read_contents(source, "train[:20%]")) == [0, 0, 1, 1, 2, 2]
    pickled_split = cloudpickle.dumps(open_dataset(str(source)).select("train"))
    assert SPLITS["train"][0][0].tobytes() not in pickled_split
    assert len([vit_jax.read_image(x["image"]) for x in cloudpickle.loads(pickled_split)]) == 30
    record = vit_jax.train(create_tiny_config(dataset=source, total_steps=60), tmp_path / "run")
    assert (record["eval/count"], record["eval/top1"]) == (9, 1)


def test_shards_are_selected_by_glob_or_brace_range(tmp_path):
    dataset_writers.write_tars(tmp_path, SPLITS)
    assert len(read_contents(tmp_path / "data-train-*.tar", "all")) == 30
    assert len(read_contents(tmp_path / "data-train-{001..001}.tar", "all")) == 15
    with pytest.raises(UserError, match=r"no file .*train-002\.tar"):
        open_dataset(str(tmp_path / "data-train-{000..002}.tar"))


def test_tar_labels_come_from_json_or_from_the_archives_name(tmp_path):
    a = write_tar(tmp_path / "a.tar", {"1.png": encode_png(PIXELS), "1.json": b'{"label": "cat"}'})
    assert open_dataset(str(a)).class_names == ("cat",)
    for name in ("n01", "n02"):
        write_tar(tmp_path / f"{name}.tar", {"1.PNG": encode_png(PIXELS)})
    assert open_dataset(str(tmp_path / "n*.tar")).class_names == ("n01", "n02")


def test_a_tar_sample_with_two_images_is_rejected(tmp_path):
    members = {"1.png": encode_png(PIXELS), "1.mask.png": encode_png(PIXELS), "1.cls": b"0"}
    with pytest.raises(UserError, match="more than one image for 1"):
        open_dataset(str(write_tar(tmp_path / "a.tar", members)))


def test_a_modified_file_invalidates_its_cached_index(tmp_path):
    for seed in (0, 1):
        source = dataset_writers.write_npz(tmp_path, {"train": create_arrays(9 + seed, seed)})
        assert read_contents(source, "train") == get_expected_contents(
            *create_arrays(9 + seed, seed)
        )


def test_npz_supports_class_names_one_hot_labels_and_grayscale_images(tmp_path):
    arrays = dict(images=np.zeros((3, 5, 5)), labels=np.eye(3)[[2, 0, 1]], class_names=list("abc"))
    np.savez(tmp_path / "a.npz", **arrays)
    data = open_dataset(str(tmp_path / "a.npz"))
    assert (data.class_names, data.multi_label) == (("a", "b", "c"), False)
    assert {x["image"].name[-3:]: x["label"] for x in data.select("all")} == {
        "[0]": 2,
        "[1]": 0,
        "[2]": 1,
    }


@pytest.mark.parametrize(
    ("container", "pattern", "truncated_size", "message"),
    [
        ("tars", "*train-000.tar", 3000, "truncated"),
        ("tars", "*train-000.tar", 4096, "truncated"),
        ("parquet", "data/train*", 900, "Cannot read"),
        ("npz", "*.npz", 900, "Cannot read"),
        ("idx", "train-images*", 900, "Cannot read"),
        ("packed", "packed/train*", 900, "Cannot read"),
    ],
)
def test_a_truncated_file_raises(tmp_path, container, pattern, truncated_size, message):
    source = getattr(dataset_writers, f"write_{container}")(tmp_path, SPLITS)
    [file] = tmp_path.glob(pattern)
    file.write_bytes(file.read_bytes()[:truncated_size])
    with pytest.raises(UserError, match=message):
        open_dataset(str(source))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (dict(a=np.ones(2)), "needs arrays 'images' and 'labels'"),
        (dict(x=np.ones((2, 4, 4)), y=np.ones(3)), "labels of shape"),
        (dict(x=np.ones((2, 4, 4)), y=[0.5, 1]), "all integers or all names"),
        (dict(x=np.ones((2, 4, 4)), y=[-2, 1]), "the label -2"),
        (dict(x=np.ones((2, 4, 4)), y=[0, 10**12]), "Labels must be in \\[0"),
        (dict(x=np.array([print, print]), y=[0, 1]), "Cannot read"),
    ],
)
def test_invalid_arrays_raise(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        open_dataset(str(tmp_path / "a.npz"))


def read_table(tmp_path, text):
    write_images(tmp_path, {"my pics": 3})
    (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    data = open_dataset(str(tmp_path / "a.csv"))
    names = np.array(data.class_names)
    return {x["image"][-5]: names[x["label"]].tolist() for x in data.select("all")}


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nmy pics/0.png,Kätzchen\nmy pics/1.png,"dog, big"\n',
        "\ufeffPath;Label;\r\n\r\nmy pics\\0.png;Kätzchen;\r\n;;\r\nmy pics\\1.png; dog, big ;\r\n",
        "My photos\n\nid\tClass Name\tFile\n1\tKätzchen\tmy pics/0.png\n2\tdog, big\tmy pics/1.png",
        'sep=,\n"my pics/0.png", "Kätzchen"\n"my pics/1.png", "dog, big"\n',
        'image,Kätzchen,"dog, big"\nmy pics/0.png,1,0\nmy pics/1.png,0,1\n',
    ],
)
def test_table_dialects_parse_identically(tmp_path, text):
    assert read_table(tmp_path, text) == {"0": "Kätzchen", "1": "dog, big"}


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nmy pics/0.png,a|b\nmy pics/1.png,b\nmy pics/2.png,\n",
        'path,tags\nmy pics/0.png,"a, b"\nmy pics/1.png,b\nmy pics/2.png\n',
        "path,a,b\nmy pics/0.png,1,1\nmy pics/1.png,0,1\nmy pics/2.png,0,0\n",
    ],
)
def test_tables_support_multi_label_rows(tmp_path, text):
    assert read_table(tmp_path, text) == {"0": ["a", "b"], "1": ["b"], "2": []}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nmy pics/0.png,a\ngone.png,b", r"line 3: there is no file .*gone\.png"),
        ("path,label\nmy pics/9,a\nmy pics/0.png,a\nmy pics/1.png,b", "line 2"),
        ("path,label\nmy pics/0.png,a\nmy pics/1.png,", "line 3: the image has no label"),
        ("path,label\nmy pics/0.png,a\nmy pics/0.png,b", "also on line 2"),
        ("path,label\nmy pics/0.png,dog, big", "line 2: more than 2 cells"),
        ("path,label\nmy pics/0.png,Dog\nmy pics/1.png,dog", "both 'Dog' and 'dog'"),
        ("path,color,size\nmy pics/0.png,red,big", "which column"),
        ("path,label,split\nmy pics/0.png,a,fold1", "line 2: the split"),
        ("path,label\n", "names an image"),
        ("path,label\nmy pics/0.png,Kätzchen".encode("cp1252"), "UTF-8"),
    ],
)
def test_an_invalid_table_raises(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_table(tmp_path, text)


@pytest.mark.slow
def test_multi_label_data_trains_with_sigmoids_and_reports_map(tmp_path, cli):
    labels = np.random.default_rng(0).random((100, 3)) < 0.5
    images = np.broadcast_to(255 * labels[:, None, None], (100, 8, 8, 3)).astype(np.uint8)
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    vit_jax.pack(tmp_path / "a.npz", tmp_path / "packed")
    vit_jax.train(create_tiny_config(dataset=tmp_path / "packed", total_steps=25), tmp_path / "run")
    vit_jax.convert(tmp_path / "run", tmp_path / "hf", to="hf")
    probabilities = np.zeros((100, 3))
    for row, predictions in zip(
        probabilities, vit_jax.predict(vit_jax.load(tmp_path / "hf"), images), strict=True
    ):
        row[[x["index"] for x in predictions]] = [x["probability"] for x in predictions]
    assert probabilities.sum(1).max() > 1.2
    scores = json.loads(cli("eval", tmp_path / "run", tmp_path / "a.npz", "--json"))
    assert scores["map"] == pytest.approx(average_precision_score(labels, probabilities))
    assert scores["map"] > 0.9
