"""Parity with stored outputs of the ViT authors' reference implementation."""

import numpy as np
import pytest
from builders import GOLDEN_DIRECTORY, compute_model_logits, get_numpy_weights

import vit_jax
from vit_jax.fields import parse_dataclass
from vit_jax.models import weights
from vit_jax.runtime import sharding
from vit_jax.tasks.classification import Classification
from vit_jax.training.config import TrainConfig
from vit_jax.training.initialization import create_initial_checkpoint
from vit_jax.training.schedules import get_hyperparameters
from vit_jax.training.state import init_state
from vit_jax.training.step import create_train_step


@pytest.mark.parametrize("name", ["vit", "vit_gap", "hybrid"])
def test_logits_match_before_and_after_resizing(name):
    expected = np.load(GOLDEN_DIRECTORY / f"{name}.expected.npz")
    for prefix in ("", "resized_"):
        images = expected[f"{prefix}images"]
        model = vit_jax.load(
            GOLDEN_DIRECTORY / f"{name}.npz", image_size=images.shape[1] if prefix else None
        )
        logits = compute_model_logits(model, vit_jax.preprocess(model, images))
        np.testing.assert_allclose(logits, expected[f"{prefix}logits"], atol=1e-4, rtol=0)
    positions = get_numpy_weights(model)["positions"]
    np.testing.assert_allclose(positions, expected["resized_pos_embedding"][0], atol=1e-5, rtol=0)


def test_mixer_logits_match_and_npz_export_round_trips(tmp_path):
    expected, model = (
        np.load(GOLDEN_DIRECTORY / "mixer.expected.npz"),
        vit_jax.load(GOLDEN_DIRECTORY / "mixer.npz"),
    )
    logits = compute_model_logits(model, vit_jax.preprocess(model, expected["images"]))
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)
    vit_jax.convert(model, tmp_path / "mixer.npz")
    written = np.load(tmp_path / "mixer.npz")
    for name, array in np.load(GOLDEN_DIRECTORY / "mixer.npz").items():
        np.testing.assert_array_equal(written[name], array)


def test_twelve_fine_tuning_steps_match_learning_rates_and_losses(capsys):
    expected = np.load(GOLDEN_DIRECTORY / "vit.expected.npz")
    fields = dict(
        pretrained="vit", pretrained_dir=GOLDEN_DIRECTORY, pp={"crop": 56}, optimizer="sgd"
    )
    config = parse_dataclass(
        TrainConfig, fields | dict(total_steps=12, warmup_steps=3, base_lr=0.1, batch=8)
    )
    checkpoint = create_initial_checkpoint(config, tuple("abcde"))
    assert "pre_logits, the old head's tanh layer, is dropped" in capsys.readouterr().err
    arrays, task = (
        weights.split_model(checkpoint.to_model())[1],
        Classification(checkpoint.description),
    )
    train_step = create_train_step(task, task.description, config, sharding.make_mesh())
    state = init_state(arrays, config, task)
    batch = {"image": expected["finetune_images"], "label": expected["finetune_labels"]}
    for step in range(12):
        state, metrics = train_step(state, batch, get_hyperparameters(config, step))
        assert float(metrics["learning_rate"]) == pytest.approx(
            expected["finetune_lrs"][step], 1e-5
        )
        assert float(metrics["loss"]) == pytest.approx(expected["finetune_losses"][step], abs=1e-4)
