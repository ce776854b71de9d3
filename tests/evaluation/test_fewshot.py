import json

import numpy as np
import pytest
from builders import write_images
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import vit_jax
from vit_jax.data.sources.registry import open_dataset
from vit_jax.evaluation.fewshot import compute_ridge_scores
from vit_jax.inference.fewshot import sample_dataset_episodes


@given(st.integers(1, 20), st.integers(2, 60), st.sampled_from([1.0, 1024.0]))
def test_scores_match_scikit_learn_ridge_in_primal_and_dual_form(shots, width, penalty):
    rng, labels = np.random.default_rng(shots), np.arange(3 * shots) % 3
    support, queries = rng.normal(2, 5, (len(labels), width)), rng.normal(2, 5, (7, width))
    scaler = StandardScaler().fit(support)
    x, y = (np.c_[scaler.transform(x), np.full(len(x), 100)] for x in (support, queries))
    expected = Ridge(penalty, fit_intercept=False).fit(x, 2 * np.eye(3)[labels] - 1).predict(y)
    np.testing.assert_allclose(
        compute_ridge_scores(support, labels, queries, penalty), expected, atol=1e-3
    )


def test_the_command_matches_ridge_classifier_accuracy(digits_run, cli):
    scores = json.loads(cli("fewshot", digits_run, "digits", "--shots", "1,10", "--json"))
    model, episodes = (
        vit_jax.load(digits_run),
        sample_dataset_episodes(open_dataset("digits"), [1, 10]),
    )

    def compute_features(split):
        images, labels = ([x[name] for x in split] for name in ("image", "label"))
        return np.asarray(model.features(vit_jax.preprocess(model, images))), np.array(labels)

    (x, y), test = compute_features(episodes.support), compute_features(episodes.test)
    for score in scores:
        support_sets = [rows[:, : score["shots"]].ravel() for rows in episodes.indices]
        assert all(np.bincount(y[rows]).tolist() == [score["shots"]] * 10 for rows in support_sets)
        ridge = make_pipeline(StandardScaler(), RidgeClassifier(1024))
        expected = np.mean([ridge.fit(x[rows], y[rows]).score(*test) for rows in support_sets])
        assert score["top1"] == pytest.approx(expected, abs=1 / 360)
    assert "10 " in cli("fewshot", digits_run, "digits")


@pytest.mark.parametrize("test", [None, "train[:50%]"])
def test_support_and_test_sets_are_disjoint(tmp_path, test):
    episodes = sample_dataset_episodes(
        open_dataset(str(write_images(tmp_path, {"a": 20, "b": 20}))), [10], test
    )
    assert len(episodes.test) == (20 if test else 4)
    assert not {x["image"] for x in episodes.support} & {x["image"] for x in episodes.test}


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--shots=200", "too few for 200"), ("--shots=0", "at least 1"), ("--split=all", "outside")],
)
def test_invalid_shots_are_rejected(digits_run, cli_error, flag, message):
    assert message in cli_error("fewshot", digits_run, "digits", flag)
