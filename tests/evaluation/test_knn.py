import json
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from builders import create_tiny_config
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

import vit_jax
from vit_jax.data.sources.registry import open_dataset
from vit_jax.errors import UserError
from vit_jax.evaluation import knn
from vit_jax.inference.fewshot import select_train_and_test


def create_reference_classifier(neighbor_count):
    return KNeighborsClassifier(
        neighbor_count, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07)
    )


@given(
    neighbor_count=st.integers(1, 30),
    extra_row_count=st.integers(0, 60),
    width=st.integers(2, 40),
    chunk_elements=st.integers(1, 2000),
    seed=st.integers(0, 2**16),
)
def test_predictions_match_scikit_learn_for_any_chunk_size(
    neighbor_count, extra_row_count, width, chunk_elements, seed
):
    rng = np.random.default_rng(seed)
    bank, queries = (
        rng.normal(size=(row_count, width)) * rng.lognormal(size=(row_count, 1))
        for row_count in (neighbor_count + extra_row_count, 50)
    )
    labels = rng.choice([0, 1, 2, 5], len(bank))
    with mock.patch.object(knn, "_MAX_CHUNK_ELEMENTS", chunk_elements):
        actual = knn.predict_knn_labels(bank, labels, queries, neighbor_count)
    expected = create_reference_classifier(neighbor_count).fit(bank, labels).predict(queries)
    np.testing.assert_array_equal(actual, expected)


def test_the_full_similarity_matrix_is_never_allocated(monkeypatch):
    monkeypatch.setattr(knn, "_MAX_CHUNK_ELEMENTS", 2**15)
    features = np.random.default_rng(0).normal(size=(2000, 8)).astype(np.float32)
    labels = np.arange(len(features)) % 7
    tracemalloc.start()
    try:
        predictions = knn.predict_knn_labels(features, labels, features, 1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(predictions, labels)
    assert peak_bytes < 4 * len(features) ** 2 / 10


def test_a_zero_feature_vector_is_not_a_nearest_neighbor():
    bank = np.array([[0.0, 0.0], [1.0, 0.0]])
    assert knn.predict_knn_labels(bank, np.array([0, 1]), np.ones((1, 2)), 1).tolist() == [1]


def test_the_command_and_the_training_metric_match_scikit_learn(tmp_path, cli):
    metrics = vit_jax.train(create_tiny_config(**{"fewshot.knn": 3}), tmp_path)
    model = vit_jax.load(tmp_path)

    def compute_features(split):
        images, labels = ([x[name] for x in split] for name in ("image", "label"))
        return np.asarray(model.features(vit_jax.preprocess(model, images))), labels

    train, test = map(compute_features, select_train_and_test(open_dataset("digits")))
    expected = {
        k: pytest.approx(create_reference_classifier(k).fit(*train).score(*test), abs=0.006)
        for k in (3, 20)
    }
    assert metrics["fewshot/knn"] == expected[3]
    scores = json.loads(cli("fewshot", tmp_path, "digits", "--knn", "--json"))
    assert scores == [{"neighbors": 20, "top1": expected[20], "count": len(test[1])}]
    table = cli("fewshot", tmp_path, "digits", "--knn", 3)
    assert "neighbors" in table
    assert f"{metrics['fewshot/knn']:.2%}" in table


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--knn=0", "knn must be at least 1"),
        ("--knn=5000", "knn=5000 exceeds"),
        ("--knn --shots=5", "knn cannot be combined with shots"),
        ("--knn --penalty=1", "knn cannot be combined with penalty"),
    ],
)
def test_invalid_flags_are_rejected(digits_run, cli_error, flags, message):
    assert message in cli_error("fewshot", digits_run, "digits", *flags.split())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fewshot.knn": 0}, "fewshot.knn must be at least 1"),
        ({"fewshot.knn": 5000, "fewshot.dataset": "digits"}, "knn=5000 exceeds"),
        ({"fewshot.knn": 5, "pp.test": None}, "fewshot.knn cannot be combined with pp.test"),
    ],
)
def test_invalid_fields_are_rejected_before_any_write(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        vit_jax.train(create_tiny_config(**fields), tmp_path / "run")
    assert not (tmp_path / "run").exists()
