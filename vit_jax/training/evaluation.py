"""Evaluation during training."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.dataset import Split
from vit_jax.data.sources.registry import open_dataset
from vit_jax.errors import create_conflict_error
from vit_jax.evaluation.accuracy import AccuracyEvaluator
from vit_jax.evaluation.evaluator import Evaluator, concatenate_batches
from vit_jax.evaluation.fewshot import FewShotEpisodes, sample_episodes
from vit_jax.evaluation.knn import KnnEvaluation
from vit_jax.evaluation.regression import RegressionEvaluator
from vit_jax.evaluation.runner import Runner
from vit_jax.inference.fewshot import select_train_and_test
from vit_jax.reports.misclassifications import save_misclassifications
from vit_jax.reports.regression import save_regression_summary
from vit_jax.runtime import distributed
from vit_jax.training.config import TrainConfig
from vit_jax.training.data import TrainingData
from vit_jax.training.memory_planner import MemoryPlan
from vit_jax.training.metrics_writer import ScalarMetrics
from vit_jax.training.program import TrainProgram
from vit_jax.training.state import TrainState
from vit_jax.workdir import MISCLASSIFICATIONS_FILE

SPLIT_NAMES = {"val": "validation", "eval": "test"}  # By the prefix of their metrics.


class TrainingEvaluation:
    """Computes the task's metrics on the held-out splits, and few-shot and k-NN accuracy."""

    def __init__(self, config: TrainConfig, data: TrainingData, workdir: Path):
        self._held_out, self._workdir = data.held_out, workdir
        self._episodes: FewShotEpisodes | None = None
        self._knn: KnnEvaluation | None = None
        shots, neighbor_count = config.fewshot.shots, config.fewshot.knn
        if shots or neighbor_count:
            train, test, class_names = _select_fewshot_data(config, data)
            if shots:
                self._episodes = sample_episodes(train, test, class_names, shots)
            if neighbor_count:
                self._knn = KnnEvaluation(train, test, len(class_names), neighbor_count)

    def evaluate(self, program: TrainProgram, plan: MemoryPlan, state: TrainState) -> ScalarMetrics:
        config, task = program.config, program.task
        weights = state.weights | (state.average if config.weights == "average" else {})
        runner = Runner(
            task.bind_weights(weights, program.description.with_spec(scan=plan.scan)),
            batch=config.batch_eval or config.batch // plan.accum_steps,
            upright=bool(config.pp.upright),
            workers=config.workers,
            mesh=program.mesh,
            wrap_transform=task.create_eval_transform,
        )
        metrics: ScalarMetrics = {}
        for prefix, split in self._held_out.items():
            if prefix == list(self._held_out)[-1]:  # The report shows the last split's errors.
                save = functools.partial(self._save_errors, runner, SPLIT_NAMES[prefix], split)
                runner = dataclasses.replace(runner, on_evaluated=save)
            metrics |= {f"{prefix}/{x}": y for x, y in task.evaluate(split, runner).items()}
        if self._knn:
            metrics["fewshot/knn"] = self._knn.compute_accuracy(runner)
        by_shots = self._episodes.compute_accuracies(runner) if self._episodes else {}
        return metrics | {f"fewshot/{k}shot": float(np.mean(x)) for k, x in by_shots.items()}

    def _save_errors(
        self, runner: Runner, split_name: str, split: Split, evaluator: Evaluator, state: Any
    ) -> None:
        def save() -> None:
            if isinstance(evaluator, AccuracyEvaluator):
                file, description = (
                    self._workdir / MISCLASSIFICATIONS_FILE,
                    runner.model.description,
                )
                save_misclassifications(
                    concatenate_batches(state), split, description, split_name, file
                )
            elif isinstance(evaluator, RegressionEvaluator):
                outputs = concatenate_batches(state)
                save_regression_summary(
                    self._workdir,
                    split_name,
                    split,
                    evaluator.target_names,
                    outputs["expected"],
                    outputs["predicted"],
                    runner.upright,
                    runner.model.description.preprocessing.value_range,
                )

        distributed.run_on_primary(save)


def _select_fewshot_data(
    config: TrainConfig, data: TrainingData
) -> tuple[Split, Split, tuple[str, ...]]:
    """Returns the training split, the test split and the class names that `fewshot` uses."""
    if config.fewshot.dataset:
        dataset = open_dataset(config.fewshot.dataset, tfds_data_dir=config.tfds_data_dir)
        return *select_train_and_test(dataset), dataset.class_names
    if "eval" not in data.held_out:
        field = "fewshot.shots" if config.fewshot.shots else "fewshot.knn"
        raise create_conflict_error(field, "pp.test=none", "it needs images to test on")
    return data.train, data.held_out["eval"], data.dataset.class_names
