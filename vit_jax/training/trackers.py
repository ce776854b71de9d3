"""Sends a run's metrics to Weights & Biases or MLflow. Their environment variables apply."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vit_jax.errors import UserError
from vit_jax.fields import flatten_fields
from vit_jax.filesystem import read_json, write_json
from vit_jax.training.config import RuntimeConfig, TrainConfig
from vit_jax.training.metrics_writer import ScalarMetrics
from vit_jax.workdir import TRACKER_FILE

type MetricsCallback = Callable[[int, ScalarMetrics], object]
type _TrackedRun = Iterator[tuple[str, MetricsCallback]]  # Yields the run's ID and its callback.


def require_tracker(config: RuntimeConfig) -> None:
    """Raises UserError if the library of `tracker` is not installed."""
    if (name := config.tracker) and not importlib.util.find_spec(name):
        raise UserError(f"tracker={name} needs the {name} extra: pip install 'vit-jax[{name}]'")


@contextlib.contextmanager
def open_tracker(config: TrainConfig, workdir: Path) -> Iterator[MetricsCallback]:
    """Starts the tracker's run, or continues the one whose ID the workdir stores."""
    assert config.tracker
    file, open_run = workdir / TRACKER_FILE, {"wandb": _open_wandb, "mlflow": _open_mlflow}
    run_ids = read_json(file) if file.exists() else {}
    library, values = importlib.import_module(config.tracker), config.to_json()
    with open_run[config.tracker](library, run_ids.get(config.tracker), workdir.name, values) as (
        run_id,
        callback,
    ):
        write_json(file, run_ids | {config.tracker: run_id})
        yield callback


@contextlib.contextmanager
def _open_wandb(wandb: Any, run_id: str | None, name: str, values: dict[str, Any]) -> _TrackedRun:
    try:
        run = wandb.init(id=run_id, resume="allow" if run_id else None, name=name, config=values)
    except wandb.Error as error:
        raise UserError(
            f"tracker=wandb: {error} To log locally, set WANDB_MODE=offline."
        ) from error
    with run:
        # Its own step must increase, but a resumed run repeats the steps after its checkpoint.
        run.define_metric("*", step_metric="step")
        yield run.id, lambda step, metrics: run.log({"step": step, **metrics})


@contextlib.contextmanager
def _open_mlflow(mlflow: Any, run_id: str | None, name: str, values: dict[str, Any]) -> _TrackedRun:
    try:
        run = mlflow.start_run(run_id, run_name=name)
    except mlflow.MlflowException as error:
        raise UserError(f"tracker=mlflow: {error}") from error
    with run:
        if not run_id:  # Its parameters are immutable.
            mlflow.log_params(flatten_fields(values))
        yield run.info.run_id, lambda step, metrics: mlflow.log_metrics(metrics, step)
