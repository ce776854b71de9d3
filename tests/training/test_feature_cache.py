"""A linear probe computes features once, and trains the same head as it would without a cache."""

import functools
import shutil

import numpy as np
import pytest
from builders import (
    assert_weights_bitwise_equal,
    create_small_family_model,
    create_tiny_config,
    get_numpy_weights,
)

import vit_jax
from vit_jax.checkpoints import native
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.data.transforms.augmentation import DecodeAndResize
from vit_jax.training import feature_cache, summary
from vit_jax.training.config import TrainConfig
from vit_jax.training.trainer import Trainer


@pytest.fixture(scope="module")
def create_config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("probe") / "base"
    model = create_small_family_model("ViT-Ti/4", image_size=8)
    native.write_checkpoint(Checkpoint.from_model(model), directory)
    fields = {"model.depth": 2, "pp.train": "train[:40]", "pp.random_crop": "none", "pp.flip": True}
    return functools.partial(
        create_tiny_config,
        pretrained=str(directory),
        linear_probe=True,
        batch=32,
        total_steps=8,
        checkpoint_every=4,
        base_lr=0.03,
        **fields,
    )


@pytest.fixture(scope="module")
def cached_run(create_config, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("probe") / "run"
    vit_jax.train(create_config(), workdir)
    return workdir


def test_the_head_equals_that_of_an_uncached_run(create_config, cached_run, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "find_cache_obstacle", lambda program: "of the test")
    vit_jax.train(create_config(), tmp_path)
    actual, expected = (get_numpy_weights(vit_jax.load(x)) for x in (cached_run, tmp_path))
    assert np.abs(expected["head.kernel"]).max() > 0.05
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, err_msg=name)


def test_a_resumed_run_reads_each_image_once_and_is_bitwise_identical(
    create_config, cached_run, tmp_path, monkeypatch
):
    workdir = shutil.copytree(cached_run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/8")
    calls, decode = [], DecodeAndResize.__call__
    monkeypatch.setattr(DecodeAndResize, "__call__", lambda *x: calls.append(1) or decode(*x))
    vit_jax.train(create_config(), workdir)
    assert len(calls) == 40 + 1  # One more call determines the shapes of a batch.
    assert_weights_bitwise_equal(vit_jax.load(workdir / "checkpoints/8"), vit_jax.load(cached_run))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"pp.random_crop": "mild"}, "pp.random_crop=mild"),
        ({"pp.mixup": 0.2}, "random augmentation"),
        ({"model.stochastic_depth": 0.1}, "model.stochastic_depth"),
        ({"total_steps": 2}, "too short"),
    ],
)
def test_features_that_vary_or_are_not_reused_are_not_cached(
    create_config, tmp_path, fields, reason
):
    with Trainer(TrainConfig.from_dict(create_config(**fields)), tmp_path) as trainer:
        assert not trainer.program.caches_features
        assert reason in summary.format_feature_cache(trainer.program)
