import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import TINY, compute_model_logits, create_random_model
from sklearn import metrics

import vit_jax
from vit_jax.data.codecs.images import EncodedImage
from vit_jax.data.dataset import Split
from vit_jax.data.loader import create_evaluation_loader, create_training_loader
from vit_jax.evaluation.accuracy import AccuracyEvaluator
from vit_jax.evaluation.runner import Runner


def load_samples(steps, workers=None, seed=0, size=60, repeats=1):
    split = Split(size, lambda index: {"image": "", "label": index})
    options = dict(
        batch_size=20, seed=seed, steps=steps, shard_batch=dict, workers=workers, repeats=repeats
    )
    with create_training_loader(
        split, lambda _: lambda x, rng: x | {"image": rng.random(1)}, **options
    ) as batches:
        return np.array([[batch["label"], batch["image"][:, 0]] for batch in batches])


def test_a_batch_depends_only_on_seed_and_step():
    expected = load_samples(range(9), workers=1)
    np.testing.assert_array_equal(load_samples(range(4, 9), workers=3), expected[4:])
    assert not np.array_equal(load_samples(range(9), seed=1), expected)


@pytest.mark.slow
def test_worker_processes_yield_identical_batches_from_a_script_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path += {[str(x) for x in Path(__file__).parents[:2]]!r}\n"
        "from test_loader import load_samples\n"
        "actual, expected = (load_samples(range(4, 19), workers=count) for count in (5, 1))\n"
        "print((actual == expected).all())\n"
    )
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True
    )
    assert result.stdout == "True\n", result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["corrupt", "killed"])
def test_a_worker_process_failure_raises_user_error(fault):
    def augment(example, rng):
        return vit_jax.read_image(example["image"]) if fault == "corrupt" else os._exit(9)

    split = Split(9, lambda _: {"image": EncodedImage("bad.jpg", b"no"), "label": 0})
    options = dict(batch_size=4, seed=0, steps=range(9), shard_batch=dict, workers=5)
    with (
        pytest.raises(vit_jax.UserError, match="bad.jpg" if fault == "corrupt" else "worker died"),
        create_training_loader(split, lambda _: augment, **options),
    ):
        pass


def test_each_epoch_is_a_new_permutation_with_new_random_samples():
    labels, samples = load_samples(range(6)).swapaxes(0, 1).reshape(2, 2, 60)
    assert sorted(labels[0]) == sorted(labels[1]) == list(range(60))
    assert labels[0].tolist() != labels[1].tolist()
    assert len(np.unique(samples)) == 120


def test_repeated_augmentation_yields_three_independently_augmented_copies():
    labels, samples = load_samples(range(1), repeats=3)[0]
    assert sorted(np.unique(labels, return_counts=True)[1]) == [2] + [3] * 6
    assert len(set(samples)) == 20
    assert (labels != np.roll(labels, 1)).all()


def load_evaluation_batches(examples, batch_size, transform=lambda example, _: example):
    split = Split(len(examples), examples.__getitem__)
    with create_evaluation_loader(split, transform, batch_size=batch_size, shard_batch=dict) as x:
        return list(x)


def test_evaluation_batches_have_every_key_and_mask_the_padding():
    examples = [{"count": i, "value": i or 0.5, "flags": np.ones(2, bool)} for i in range(5)]
    first, last = load_evaluation_batches(examples, 3)
    assert [x.dtype.name for x in first.values()] == ["int32", "float32", "bool", "bool", "int32"]
    assert first["value"].tolist() == [0.5, 1, 2]
    assert last["count"].tolist() == last["example_index"].tolist() == [3, 4, 4]
    assert last["example_mask"].tolist() == [True, True, False]


def test_an_evaluation_generator_depends_only_on_the_example_index():
    def sample(batch_size):
        batches = load_evaluation_batches([{}] * 6, batch_size, lambda _, rng: {"x": rng.random()})
        return np.concatenate([batch["x"][batch["example_mask"]] for batch in batches]).tolist()

    assert sample(1) == sample(4) == sample(70)
    assert len(set(sample(1))) == 6


@pytest.mark.parametrize("values", [["a"], [[1], [1, 2]], [[1]] * 32 + [[1, 2]], [[[1], []]]])
def test_a_ragged_or_non_numeric_feature_is_named(values):
    with pytest.raises(vit_jax.UserError, match=r"'text'.*Pad or encode"):
        load_evaluation_batches([{"text": value} for value in values], 64)


def test_examples_are_loaded_lazily():
    assert load_samples(range(10**6, 10**6 + 1), size=10**9).shape == (1, 2, 20)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize(("batch", "workers"), [(1, 1), (64, 3), (17, 2), (5000, 2)])
def test_1003_images_count_once_each_and_score_as_in_scikit_learn(batch, workers):
    model, rng = create_random_model(image_size=8, num_classes=10, **TINY), np.random.default_rng(0)
    images = rng.integers(256, size=(1003, 8, 8, 3), dtype=np.uint8)
    labels = rng.choice(9, 1003, p=np.arange(1, 10) / 45)
    split = Split(1003, lambda index: {"image": images[index], "label": labels[index]})
    logits = compute_model_logits(model, vit_jax.preprocess(model, images)).astype(np.float64)
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert Runner(model, batch, workers=workers).evaluate(
        split, AccuracyEvaluator()
    ) == pytest.approx(
        {
            "count": 1003,
            "top1": metrics.accuracy_score(labels, logits.argmax(1)),
            "top5": metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(10)),
            "balanced": metrics.balanced_accuracy_score(labels, logits.argmax(1)),
            "loss": metrics.log_loss(labels, probabilities, labels=range(10)),
        }
    )
