"""The batch loader for a user's own loop, and class balancing."""

import re
from pathlib import Path

import numpy as np
import pytest
from builders import create_tiny_config, read_metric_records, write_images
from sklearn.utils.class_weight import compute_class_weight

import vit_jax
from vit_jax import UserError
from vit_jax.training.config import TrainConfig
from vit_jax.training.trainer import Trainer

COUNTS = {"train/common": 36, "train/rare": 4, "test/common": 2, "test/rare": 2}


@pytest.fixture(scope="module")
def imbalanced_data(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("imbalanced"), COUNTS)


def test_the_documented_loop_learns():
    page = (Path(__file__).parents[2] / "docs/runs.md").read_text()
    exec(re.search(r"```python\n(# own_loop.py.*?)```", page, re.S)[1], namespace := {})
    batches = vit_jax.iterate_batches(namespace["config"], "test")
    assert namespace["correct_count"] > 0.7 * sum(x["example_mask"].sum() for x in batches)


def test_batches_resume_at_any_step():
    config = create_tiny_config(**{"pp.random_crop": "pad", "pp.mixup": 0.5})
    batches, later = (
        list(vit_jax.iterate_batches(config)),
        vit_jax.iterate_batches(config, "train", 4),
    )
    assert len(batches) == 6
    for actual, expected in zip(later, batches[4:], strict=True):
        for name in ("pixels", "targets"):
            np.testing.assert_array_equal(actual[name], expected[name])
    assert batches[0]["targets"].max(1).min() < 0.9


def test_balanced_sampling_draws_each_class_equally_and_uses_every_image(imbalanced_data):
    fields = dict(dataset=imbalanced_data, class_balance="sampling", batch=8, total_steps=9)
    batches = list(vit_jax.iterate_batches(create_tiny_config(**fields)))
    assert np.bincount(np.concatenate([x["label"] for x in batches])).tolist() == [36, 36]
    assert len({image.tobytes() for x in batches for image in np.asarray(x["image"])}) == 40


def test_class_weights_match_scikit_learn_and_scale_each_examples_loss(
    imbalanced_data, tmp_path, capsys
):
    config = create_tiny_config(dataset=imbalanced_data, class_balance="weights", total_steps=1)
    vit_jax.train(config, tmp_path)
    assert "common has 36 and rare has 4. The loss weights" in capsys.readouterr().err
    weights = compute_class_weight("balanced", classes=np.arange(2), y=[0] * 36 + [1] * 4)
    labels = np.asarray(next(vit_jax.iterate_batches(config))["label"])
    expected = np.log(2) * weights[labels].mean()  # The head starts at zero.
    assert expected != pytest.approx(np.log(2), rel=0.01)
    assert read_metric_records(tmp_path)[0]["train/loss"] == pytest.approx(expected, rel=1e-5)


def test_the_imbalance_is_shown_before_training(imbalanced_data, tmp_path, capsys):
    config = TrainConfig.from_dict(create_tiny_config(dataset=imbalanced_data))
    with Trainer(config, tmp_path) as trainer:
        trainer.announce_run()
    assert "common has 36 and rare has 4. Set class_balance" in capsys.readouterr().err


def test_class_balance_needs_classes(tmp_path):
    config = create_tiny_config(task="masked-patches", class_balance="sampling")
    with pytest.raises(UserError, match="class_balance=sampling"):
        vit_jax.train(config, tmp_path)
