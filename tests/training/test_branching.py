"""Extending a run, forking it, relaunching its config, and keeping its head."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from builders import (
    assert_weights_bitwise_equal,
    create_tiny_config,
    get_numpy_weights,
    read_metric_records,
    write_images,
)

import vit_jax
from vit_jax import UserError
from vit_jax.training.config import TrainConfig
from vit_jax.training.trainer import Trainer
from vit_jax.workdir import list_checkpoint_steps

SCHEDULE = {"decay_type": "rsqrt", "warmup_steps": 2, "cooldown_steps": 3, "total_steps": 7}
SCHEDULE |= {"keep_steps": (2,), "pp.random_crop": "pad", "model.dropout": 0.1}


def create_config(**overrides):
    return create_tiny_config(**SCHEDULE | overrides)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("branching")
    vit_jax.train(create_config(), root / "short")
    vit_jax.train(create_config(total_steps=12), root / "long")
    return root


def assert_same_run(actual, expected):
    assert_weights_bitwise_equal(vit_jax.load(actual), vit_jax.load(expected))
    curves = (
        [(x["step"], x["train/loss"]) for x in read_metric_records(run)]
        for run in (actual, expected)
    )
    assert next(curves) == next(curves)


def test_an_extended_run_equals_a_long_one_and_keeps_its_earlier_result(runs, tmp_path):
    workdir = shutil.copytree(runs / "short", tmp_path / "run")
    config = create_config(total_steps=12, warmup_steps=None)
    vit_jax.train(config, workdir)
    assert_same_run(workdir, runs / "long")
    assert_same_run(workdir / "branches/7", runs / "short")
    launches = json.loads((workdir / "launches.json").read_text())["launches"]
    assert [launch["step"] for launch in launches] == [0, 4]
    assert vit_jax.train(config, workdir)["step"] == 12


@pytest.mark.parametrize(
    ("parent", "fork_from", "expected", "total_steps"),
    [("short", "", "long", 12), ("long", "checkpoints/2", "short", 7), ("long", "", "short", 7)],
)
def test_a_fork_equals_a_run_with_its_settings_and_outlives_its_parent(
    runs, tmp_path, cli, parent, fork_from, expected, total_steps
):
    parent = shutil.copytree(runs / parent, tmp_path / "parent")
    steps = list_checkpoint_steps(parent)
    shutil.copy(parent / "config.json", tmp_path)
    command = ["train", f"--config={tmp_path}/config.json", f"--workdir={tmp_path}/fork"]
    command += [f"--config.fork_from={parent / fork_from}", f"--config.total_steps={total_steps}"]
    cli(*command)
    assert "Changed settings: total_steps" in cli.stderr
    assert list_checkpoint_steps(parent) == steps
    shutil.rmtree(parent)
    shutil.rmtree(tmp_path / f"fork/checkpoints/{total_steps}")
    cli(*command)
    assert_same_run(tmp_path / "fork", runs / expected)


def test_a_fork_applies_a_changed_learning_rate(runs, tmp_path):
    vit_jax.train(create_config(fork_from=runs / "short", base_lr=0), tmp_path)
    assert_weights_bitwise_equal(vit_jax.load(tmp_path), vit_jax.load(runs / "short/checkpoints/4"))


def test_a_fork_keeps_the_best_checkpoint_from_before_it(tmp_path):
    fields = {"pp.train": "train[:90%]", "pp.val": "train[90%:]", "eval_every": 1, "base_lr": 0}
    fields |= {"weights": "best", "keep_steps": ()}
    vit_jax.train(create_config(**fields), tmp_path / "parent")
    vit_jax.train(create_config(**fields, fork_from=tmp_path / "parent"), tmp_path / "fork")
    assert 1 in list_checkpoint_steps(tmp_path / "fork")


@pytest.mark.parametrize(
    ("fork_from", "fields", "message"),
    [
        ("short", {"optimizer": "sgd"}, r"cannot change optimizer \(adamw -> sgd\)"),
        ("short", {"pp.crop": 16}, "cannot change pp.crop"),
        ("short", {"layer_decay": 0.5}, "cannot change layer_decay"),
        ("short", {"total_steps": 4}, "needs one by step 1"),
        ("short/checkpoints/3", {}, "steps 2, 4, 7, but none at step 3"),
        ("short/checkpoints/7", {}, "greater total_steps"),
        ("absent", {}, "is not a run"),
    ],
)
def test_an_invalid_fork_writes_nothing(runs, tmp_path, fork_from, fields, message):
    with pytest.raises(UserError, match=message):
        vit_jax.train(create_config(fork_from=runs / fork_from, **fields), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_whose_steps_depend_on_its_length_is_not_extended_in_place(tmp_path):
    vit_jax.train(create_config(decay_type="cosine"), tmp_path)
    with pytest.raises(UserError, match=r"decay_type=cosine.*fork_from"):
        vit_jax.train(create_config(decay_type="cosine", total_steps=12), tmp_path)
    assert list_checkpoint_steps(tmp_path) == [2, 4, 7]


def test_a_run_is_not_shortened_in_place(runs):
    with pytest.raises(UserError, match=r"total_steps \(12 -> 7\).*shorter"):
        vit_jax.train(create_config(), runs / "long")


def test_keep_head_matches_the_classes_by_name(runs, tmp_path):
    source = get_numpy_weights(model := vit_jax.load(runs / "long"))
    names = tuple(f"class{(index + 3) % 10}" for index in range(10))
    model.description = dataclasses.replace(model.description, class_names=names)
    vit_jax.convert(model, tmp_path / "model")
    counts = {f"{split}/class{index}": 1 for split in ("train", "test") for index in range(10)}
    fields = dict(pretrained=tmp_path / "model", keep_head=True)
    config = create_tiny_config(dataset=write_images(tmp_path / "data", counts), **fields)
    with Trainer(TrainConfig.from_dict(config), tmp_path / "run") as trainer:
        for name in ("head.kernel", "head.bias"):
            np.testing.assert_array_equal(trainer.state.weights[name], np.roll(source[name], 3, -1))
    shutil.rmtree(tmp_path / "data/train/class0")
    shutil.rmtree(tmp_path / "data/test/class0")
    with pytest.raises(UserError, match="keep_head needs a classifier of the data's 9 classes"):
        vit_jax.train(config, tmp_path / "other")
