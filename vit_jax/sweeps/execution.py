"""Runs one trial in a worker or Slurm job, and writes its result to the trial directory."""

import contextlib
import dataclasses
import functools
import os
import time
import traceback
from pathlib import Path

from vit_jax.console import console
from vit_jax.errors import UserError, summarize_error
from vit_jax.filesystem import read_json, write_json
from vit_jax.reports.records import FAILURE_FILE, RESULT_FILE
from vit_jax.runtime import distributed
from vit_jax.sweeps.experiment import Source
from vit_jax.sweeps.trials import ResolvedTrial, get_train_config
from vit_jax.tasks.registry import get_task_type
from vit_jax.training.branching import ForkPoint
from vit_jax.workdir import CONFIG_FILE, list_checkpoint_steps

LOG = "log.txt"

_read_cached = functools.cache(Source.read)


def run_trial(source: Source, resolved_trial: ResolvedTrial, sweep_directory: Path) -> None:
    directory = sweep_directory / resolved_trial["name"]
    file = directory / LOG if distributed.is_primary() else Path(os.devnull)
    with file.open("a", 1, "utf-8", "backslashreplace") as log, contextlib.redirect_stderr(log):
        try:
            _execute_action(source, resolved_trial, sweep_directory)
        except Exception as error:
            console.print(traceback.format_exc())
            is_user_error = isinstance(error, UserError)
            write_failure(
                directory,
                str(error)
                if is_user_error
                else f"{type(error).__name__}: {summarize_error(error)}",
            )


def write_failure(directory: Path, reason: str) -> None:
    (directory / FAILURE_FILE).write_text(reason + "\n", "utf-8", "backslashreplace")


def _execute_action(source: Source, resolved_trial: ResolvedTrial, sweep_directory: Path) -> None:
    start_time, directory = time.perf_counter(), sweep_directory / resolved_trial["name"]
    stage = next(x for x in _read_cached(source).stages if x.name == resolved_trial["stage"])
    config, inherited = get_train_config(resolved_trial), {}
    config_json = config.to_json()
    if resolved_trial["weights_from"]:
        source_directory = sweep_directory / resolved_trial["weights_from"]
        config = dataclasses.replace(config, pretrained=str(source_directory))
        source_results = read_json(source_directory / RESULT_FILE)["results"]
        inherited = {
            "pretrain_flops": source_results.get("pretrain_flops", 0)
            + source_results.get("flops", 0)
        }
    previous_name = resolved_trial.get("branches_from")
    if list_checkpoint_steps(directory):  # Budgets may have been added since the trial began.
        fork_from = read_json(directory / CONFIG_FILE).get("fork_from") if stage.budgets else None
        config = dataclasses.replace(config, fork_from=fork_from or config.fork_from)
    elif previous_name:
        config = dataclasses.replace(config, fork_from=str(sweep_directory / previous_name))
    results = {
        **stage.action(config, directory),
        **inherited,
        "seconds": time.perf_counter() - start_time,
    }
    if stage.budgets and config.fork_from:
        stored = read_json(directory / CONFIG_FILE)
        shared_steps = ForkPoint.parse(stored["fork_from"]).step or 0
        results["shared_flops"] = results["flops"] * shared_steps // stored["total_steps"]
    if distributed.is_primary():
        outcome = {"order": resolved_trial, "config": config_json, "results": results}
        directions = dict(get_task_type(config.task).higher_is_better)
        write_json(directory / RESULT_FILE, outcome | {"higher_is_better": directions})
