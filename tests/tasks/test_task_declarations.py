"""A task declares the direction of its scores, and whether its batch may be split."""

from pathlib import Path
from typing import ClassVar

import jax.numpy as jnp
import optax
import pytest
from builders import create_tiny_config, read_metric_records, read_train_losses

import vit_jax
from vit_jax import UserError
from vit_jax.sweeps import Experiment, Stage, grid
from vit_jax.sweeps.trials import expand_trials, resolve_trial
from vit_jax.tasks.classification import Classification
from vit_jax.training import memory_planner
from vit_jax.workdir import select_checkpoint

SPLITS = {"pp.train": "train[:90%]", "pp.val": "train[90%:]", "pp.test": None}


def register_scored_task(directions):
    values = iter([2.0, 1.0, 3.0, 2.5])

    class Scored(Classification):
        scores = ("mae",)
        higher_is_better: ClassVar = directions

        def evaluate(self, split, infer):
            return {"mae": next(values)}

    vit_jax.register_task("scored", Scored)


@pytest.mark.parametrize(("higher_is_better", "best_step"), [(False, 2), (True, 3)])
def test_the_best_checkpoint_follows_the_declared_direction(tmp_path, higher_is_better, best_step):
    register_scored_task({"mae": higher_is_better})
    vit_jax.train(
        create_tiny_config(task="scored", total_steps=4, eval_every=1, **SPLITS), tmp_path
    )
    assert [record["val/mae"] for record in read_metric_records(tmp_path)] == [2, 1, 3, 2.5]
    assert select_checkpoint(tmp_path, "best")[0].name == str(best_step)


def test_an_undeclared_direction_is_refused_before_training(tmp_path):
    register_scored_task({})
    with pytest.raises(UserError, match=r"direction of val/mae.*higher_is_better"):
        vit_jax.train(create_tiny_config(task="scored", **SPLITS), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def select_seed(**stage_options):
    tune = Stage("tune", {"task": "scored"}, [grid({"seed": [0, 1, 2, 3]})])
    final = Stage("final", best_of=tune, choosing=["seed"], by="val/mae", **stage_options)
    *candidates, winner = expand_trials(Experiment("", [tune, final]), Path(), {})
    outcomes = {
        trial.name: {"order": resolve_trial(trial, {}), "results": {"val/mae": mae}}
        for trial, mae in zip(candidates, [float("nan"), 1, 3, 2], strict=True)
    }
    return resolve_trial(winner, outcomes)["chosen"]["seed"]


def test_the_best_trial_follows_the_declared_direction():
    register_scored_task({"mae": False})
    assert select_seed() == 1
    register_scored_task({})
    assert select_seed(higher_is_better=True) == 2
    with pytest.raises(UserError, match="by=val/mae, whose direction is unknown"):
        select_seed()


class Contrastive(Classification):
    def loss(self, model, batch, key):
        features = model.features(self.pixels(batch, key), key)
        similarities = 0 * features @ features.T  # The loss is the logarithm of the batch size.
        labels = jnp.arange(len(features))
        return optax.softmax_cross_entropy_with_integer_labels(similarities, labels).mean(), {}


class Splittable(Contrastive):
    allows_micro_batches = True


@pytest.mark.parametrize(("task", "contrasted_count"), [(Contrastive, 16), (Splittable, 4)])
def test_the_planner_splits_only_a_task_that_allows_it(
    tmp_path, monkeypatch, task, contrasted_count
):
    monkeypatch.setattr(memory_planner.MemoryPlanner, "_estimate_capacity", lambda *_: 4)
    vit_jax.register_task("contrastive", task)
    vit_jax.train(
        create_tiny_config(task="contrastive", total_steps=1, **{"pp.test": None}), tmp_path
    )
    assert read_train_losses(tmp_path) == [pytest.approx(float(jnp.log(contrasted_count)))]


@pytest.mark.parametrize("fields", [{"accum_steps": 2}, {"device_memory_gb": 1e-6, "remat": True}])
def test_a_batch_that_must_be_split_is_refused_unless_the_task_allows_it(fields):
    vit_jax.register_task("contrastive", Contrastive)
    with pytest.raises(UserError, match="allows_micro_batches"):
        vit_jax.plan_training(create_tiny_config(task="contrastive", **fields))
