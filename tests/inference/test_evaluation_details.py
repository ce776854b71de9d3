"""Per-image and per-class results, confidence intervals, and label errors."""

import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.linear_model import Ridge

import vit_jax
from vit_jax.evaluation.fewshot import DEFAULT_PENALTY, standardize_features
from vit_jax.evaluation.intervals import compute_balanced_interval, compute_wilson_interval
from vit_jax.evaluation.label_errors import compute_label_margins


def read_rows(file):
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_wilson_interval_matches_scipy(count, accuracy):
    correct_count = round(accuracy * count)
    expected = binomtest(correct_count, count).proportion_ci(method="wilson")
    assert compute_wilson_interval(correct_count, count) == pytest.approx(expected, abs=1e-12)


def test_the_balanced_interval_covers_the_true_accuracy_of_imbalanced_classes():
    counts, accuracies = [400, 40, 10], [0.9, 0.7, 0.5]
    samples = np.random.default_rng(0).binomial(counts, accuracies, (1000, 3))
    intervals = np.array([compute_balanced_interval(x, counts) for x in samples])
    assert 0.92 <= np.mean((intervals[:, 0] <= 0.7) & (intervals[:, 1] >= 0.7)) <= 0.99


def test_the_tables_agree_with_the_metrics(digits_run, tmp_path, cli, cli_error):
    command = "eval", digits_run, "digits", "--out", tmp_path / "out"
    scores = json.loads(cli(*command, "--json", "--intervals"))
    images, classes = (read_rows(tmp_path / f"out/{name}.csv") for name in ("images", "classes"))
    assert len(images) == scores["count"] == sum(int(row["count"]) for row in classes)
    assert np.mean([x["label"] == x["prediction"] for x in images]) == pytest.approx(scores["top1"])
    assert np.mean([float(x["accuracy"]) for x in classes]) == pytest.approx(scores["balanced"])
    assert scores["intervals"].keys() == {"top1", "top5", "balanced"}
    assert all(low <= scores[name] <= high for name, (low, high) in scores["intervals"].items())
    assert "({:.1%} to {:.1%})".format(*scores["intervals"]["top1"]) in cli(*command[:3])
    assert "already exists" in cli_error(*command)


def test_label_margins_equal_those_of_refitting_without_each_example():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(30, 5)), rng.integers(3, size=30)
    x, y = standardize_features(features, features.mean(0), features.std(0)), np.eye(3)[labels]
    for index, (suggestion, margin) in enumerate(
        zip(*compute_label_margins(features, labels), strict=True)
    ):
        others = np.arange(30) != index
        ridge = Ridge(DEFAULT_PENALTY, fit_intercept=False).fit(x[others], y[others])
        scores = ridge.predict(x[[index]])[0]
        assert scores[suggestion] == np.delete(scores, labels[index]).max()
        assert margin == pytest.approx(scores[suggestion] - scores[labels[index]])


def test_flipped_labels_rank_first(digits_run, tmp_path, cli):
    batch = next(
        vit_jax.iterate_batches(
            vit_jax.read_config(digits_run / "config.json", {"batch": 320}), "test"
        )
    )
    is_selected = np.asarray(batch["example_mask"] & (batch["label"] < 2))
    images, labels = (np.array(batch[name])[is_selected] for name in ("image", "label"))
    flipped = [3, 20, 41]
    labels[flipped] = 1 - labels[flipped]
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    cli("eval", digits_run, tmp_path / "data.npz", "--label-errors", "--out", tmp_path / "out")
    rows = read_rows(tmp_path / "out/label_errors.csv")
    errors = vit_jax.find_label_errors(vit_jax.load(digits_run), tmp_path / "data.npz")
    assert [int(row["index"]) for row in rows] == [error["index"] for error in errors]
    assert {int(row["path"].rpartition("[")[2].rstrip("]")) for row in rows[:3]} == set(flipped)
