import numpy as np
from builders import create_small_model, write_images

import vit_jax


def test_rows_pair_features_with_their_labels_and_paths(tmp_path, cli):
    data = write_images(tmp_path / "data", {"train/a": 7, "train/b": 4, "test/b": 2})
    vit_jax.convert(model := create_small_model("tanh-head"), tmp_path / "model")
    assert "13 images, 16 features" in cli(
        "embed", tmp_path / "model", data, "--out", tmp_path / "f.npz"
    )
    actual = np.load(tmp_path / "f.npz", allow_pickle=False)
    assert sorted(actual["paths"]) == sorted(map(str, data.rglob("*.png")))
    assert [path.split("/")[-2] for path in actual["paths"]] == list(
        actual["class_names"][actual["labels"]]
    )
    expected = model.features(vit_jax.preprocess(model, actual["paths"].tolist()))
    np.testing.assert_allclose(actual["features"], expected, atol=1e-5)


def test_a_directory_without_classes_has_no_labels(tmp_path):
    actual = vit_jax.embed(create_small_model("bit"), write_images(tmp_path, {".": 3}))
    assert (actual["features"].shape, actual["labels"].tolist()) == ((3, 256), [-1] * 3)


def test_a_failure_leaves_no_file(digits_run, tmp_path, cli_error):
    data = write_images(tmp_path / "data", {"a": 3})
    (data / "a/1.png").write_text("no")
    assert "a/1.png" in cli_error("embed", digits_run, data, "--out", tmp_path / "f.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["data"]
