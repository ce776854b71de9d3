"""The trainer: sets up or restores a run, and then steps, evaluates and saves."""

import contextlib
import dataclasses
import functools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from vit_jax import process
from vit_jax import workdir as run_files
from vit_jax.checkpoints import native
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.console import log_info
from vit_jax.data.assignment import FILE_NAME
from vit_jax.data.integrity import require_readable_images
from vit_jax.data.loader import Batches, require_batch_fits_memory
from vit_jax.errors import UserError
from vit_jax.filesystem import read_json, resolve_directory
from vit_jax.models.description import Description
from vit_jax.runtime import allocator, distributed, hardware, sharding
from vit_jax.tasks.task import Metrics
from vit_jax.training import (
    artifacts,
    branching,
    class_balance,
    config_files,
    initialization,
    retention,
    summary,
    trackers,
)
from vit_jax.training.compilation import CompiledStep, compile_step
from vit_jax.training.config import TrainConfig
from vit_jax.training.data import create_loader, open_training_data
from vit_jax.training.evaluation import TrainingEvaluation
from vit_jax.training.feature_cache import create_feature_loader
from vit_jax.training.launch_record import record_launch
from vit_jax.training.memory_planner import validate_batch_size
from vit_jax.training.metrics_writer import MetricsWriter, ScalarMetrics
from vit_jax.training.preemption import PreemptionHandler, raise_for_signal
from vit_jax.training.profiling import Profiler
from vit_jax.training.program import TrainProgram
from vit_jax.training.progress import TrainingProgress
from vit_jax.training.restoration import restore_run
from vit_jax.training.run_validation import acquire_workdir, validate_fork, validate_workdir
from vit_jax.training.splitting import record_assignment, require_disjoint_splits
from vit_jax.training.throughput import ThroughputMeter, create_utilization_fn

_OUT_OF_MEMORY_HINT = "Raise accum_steps or fsdp, or set remat, or lower device_memory_gb."


def train(
    config: config_files.ConfigLike,
    workdir: str | os.PathLike,
    on_metrics: trackers.MetricsCallback | None = None,
) -> ScalarMetrics:
    """Trains a model, or resumes its run.

    Ctrl-C and SIGTERM save a checkpoint, and then raise KeyboardInterrupt and SystemExit.

    Args:
      config: A ConfigDict, a dictionary, or a name for `read_config`.
      workdir: The run's directory, local or gs://.
      on_metrics: Receives the step and the metrics of each record of metrics.jsonl, on the
        primary process. If it raises an exception, the run saves a checkpoint and stops.

    Returns:
      The metrics of the last step.
    """
    directory, config = resolve_directory(workdir), config_files.parse_config(config)
    process.cache_compilations()
    with (
        distributed.translate_peer_failures(),
        hardware.translate_out_of_memory_errors(_OUT_OF_MEMORY_HINT),
        Trainer(config, directory) as trainer,
    ):
        if trainer.is_finished:
            log_info(f"The run in {directory} has already finished.")
        else:
            trainer.announce_run()
            trainer.add_callbacks(on_metrics)
            trainer.run_steps(compile_step(trainer.program))
        trainer.write_report()
    return trainer.writer.last


class Trainer(contextlib.AbstractContextManager):
    """One run. Construction opens the data, and entering it creates or restores the state.

    Attributes:
      config: The config, with its paths, splits and schedule resolved.
      data: The splits.
      program: The task and the shapes to compile.
      state: The weights, the optimizer's state and the task's.
      step: The number of completed steps.
      writer: The run's metrics log.
    """

    def __init__(self, config: TrainConfig, workdir: Path):
        self.workdir, self.mesh = workdir, sharding.make_mesh(config.fsdp)
        validate_batch_size(config, self.mesh.size)
        self._is_resuming = bool(
            run_files.list_checkpoint_steps(workdir) and run_files.read_manifest(workdir)
        )
        trackers.require_tracker(config)
        source = workdir if self._is_resuming else None  # The run whose checkpoint to restore.
        if config.fork_from and not source:
            source = branching.find_parent_run(config.fork_from)
        stored = read_json(source / run_files.CONFIG_FILE) if source else {}
        config, self.data = open_training_data(config_files.resolve_paths(config), source)
        config = initialization.resolve_schedule(
            config, len(self.data.train), self.data.class_names, self.data.multi_label, stored
        )
        self.config = branching.resolve_fork(config, stored, self._is_resuming)
        self._fork_point: branching.ForkPoint | None = None  # Set only when a fork begins.
        if self.config.fork_from and not self._is_resuming:
            self._fork_point = branching.ForkPoint.parse(self.config.fork_from)
            validate_fork(self._fork_point.run, self.config, self.data.dataset)
        distributed.run_on_primary(
            lambda: validate_workdir(workdir, self.config, self.data.dataset)
        )
        self._evaluation = TrainingEvaluation(self.config, self.data, workdir)
        self._pending_metrics: list[tuple[int, Metrics]] = []
        self._callbacks: list[trackers.MetricsCallback] = []
        self._seconds_saving = 0.0

    # Setup.

    def __enter__(self) -> Self:
        config, data, checkpoint = self.config, self.data, None
        # Validate everything before the first write to the workdir.
        if fork_point := self._fork_point:
            self._create_program(native.read_summary(resolve_directory(str(fork_point)))[0])
        elif not self._is_resuming:
            require_disjoint_splits(config.pp, data.dataset)
            checkpoint = self._create_initial_checkpoint()
            self.program = self._create_program(checkpoint.description)
            assignment = record_assignment(config.pp, data.dataset, data.automatic_splits)
        with contextlib.ExitStack() as stack:
            stack.enter_context(acquire_workdir(self.workdir, config, data.dataset))
            if fork_point:
                distributed.run_on_primary(
                    lambda: branching.copy_fork_point(fork_point, self.workdir)
                )
            steps = distributed.run_on_primary(
                lambda: run_files.list_checkpoint_steps(self.workdir)
            )
            if checkpoint and not steps:
                distributed.run_on_primary(lambda: assignment.write(self.workdir / FILE_NAME))
                self.state, self.step = self.program.create_state(checkpoint.weights), 0
                self._step_metrics: ScalarMetrics = {}
            else:
                restored = restore_run(self.workdir, steps, self._create_program)
                self.program, self.state, self.step, self._step_metrics = restored
            self._first_step = self._saved_step = self.step
            self.writer = stack.enter_context(MetricsWriter(self.workdir, self.step))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._resources.__exit__(*exception)

    def _create_initial_checkpoint(self) -> Checkpoint:
        config, data = self.config, self.data
        splits = [data.train, *data.held_out.values()]
        distributed.run_on_primary(lambda: require_readable_images(splits))
        if config.first_stage:
            config = dataclasses.replace(config, pretrained=self._train_first_stage())
        checkpoint = initialization.create_initial_checkpoint(
            config, data.class_names, data.multi_label
        )
        description = initialization.adapt_description_to_data(
            config, checkpoint.description, data.train
        )
        itemsize = np.dtype(description.preprocessing.pixel_dtype).itemsize
        image_bytes = math.prod(description.spec.input_shape) * itemsize
        local_batch_size = len(sharding.get_local_batch_indices(config.batch))
        require_batch_fits_memory(config.batch, local_batch_size, image_bytes)
        return Checkpoint(description, checkpoint.weights)

    def _train_first_stage(self) -> str:
        """Returns the first stage's workdir."""
        stage, data = config_files.get_first_stage(self.config), self.data
        if not stage.pretrained:  # Validate the second stage before the first one runs.
            checkpoint = initialization.create_initial_checkpoint(
                self.config, data.class_names, data.multi_label
            )
            self._create_program(checkpoint.description)
        directory = self.workdir / run_files.FIRST_STAGE_DIRECTORY
        train(dataclasses.replace(stage, report=False), directory)
        return str(directory)

    def _create_program(self, description: Description) -> TrainProgram:
        task = initialization.create_task(self.config, description)
        if (labels := self.data.weighting_labels) is not None:
            task = class_balance.apply_class_weights(task, labels)
        return TrainProgram(self.config, task, self.mesh, self.data.train[0], len(self.data.train))

    @property
    def is_finished(self) -> bool:
        return self.writer.last["step"] == self.config.steps

    def announce_run(self) -> None:
        """Logs the data and the model, and writes batch.png, cost.json and launches.json."""
        program, workdir = self.program, self.workdir
        if self.step:
            log_info(f"Resuming from step {self.step}.")
        else:
            distributed.run_on_primary(
                lambda: artifacts.write_batch_preview(program, self.data, workdir)
            )
        distributed.run_on_primary(lambda: artifacts.write_cost(program, workdir))
        distributed.run_on_primary(lambda: record_launch(workdir, self.step))
        log_info(summary.format_data(self.data, self.config, workdir))
        log_info(summary.format_model(summary.summarize_model(program)))
        if self.config.linear_probe:
            log_info(summary.format_feature_cache(program))

    def add_callbacks(self, on_metrics: trackers.MetricsCallback | None) -> None:
        """Sends later records to `on_metrics` and to the config's tracker."""

        def add_on_primary() -> None:
            self._callbacks += [on_metrics] if on_metrics else []
            if self.config.tracker:
                tracker = trackers.open_tracker(self.config, self.workdir)
                self._callbacks.append(self._resources.enter_context(tracker))

        distributed.run_on_primary(add_on_primary)

    # The loop.

    def run_steps(self, train_step: CompiledStep) -> None:
        """Trains until the last step, or until a signal requests a stop."""
        config, program = self.config, self.program
        log_info(summary.format_plan(summary.summarize_plan(train_step)))
        self._plan, self._compute_utilization = train_step.plan, create_utilization_fn(program)
        with (
            self._create_loader() as batches,
            # The handler encloses the checkpoints, so that no signal interrupts the last save.
            PreemptionHandler(self.mesh, config.checkpoint_minutes) as self._preemption,
            native.RunCheckpointManager(
                self.workdir / run_files.CHECKPOINTS_DIRECTORY
            ) as self._saver,
            TrainingProgress(self.step, config.steps, config.batch) as self._progress,
            Profiler(self.workdir, config.profile_steps, self.step, config.steps) as profiler,
        ):
            if self.writer.last["step"] < self.step:  # It stopped between saving and logging.
                self._evaluate_and_log()
            self._throughput = ThroughputMeter()
            warmup_steps = {self.step, *(phase.steps.start for phase in program.phases)}
            while self.step < config.steps:
                profiler.start_or_stop(self.step, self.state)
                with self._save_on_failure():
                    batch = self._throughput.fetch_batch(batches)
                if is_warmup := self.step in warmup_steps:
                    self._log_pending_metrics()
                    self._throughput.reset()
                self.state, metrics = train_step(self.state, batch, self.step)
                self.step += 1
                self._finish_step(metrics, is_warmup)

    def _create_loader(self) -> Batches:
        config, program = self.config, self.program
        arguments = (
            self.data.train,
            range(self.step, config.steps),
            sharding.get_local_batch_indices(config.batch),
            functools.partial(sharding.shard_batch, mesh=self.mesh),
            self.data.sampling_labels,
        )
        if program.caches_features and self.step < config.steps:
            return create_feature_loader(program, self.state.weights, *arguments)
        return create_loader(config, program.task, program.phases, *arguments)

    def _finish_step(self, metrics: Metrics, is_warmup: bool) -> None:
        """Logs, saves, evaluates or stops. An executable's first step is a warm-up, and untimed."""
        config = self.config
        self._pending_metrics.append((self.step, metrics))
        request = self._preemption.poll(metrics)
        is_requested = request.stop_signal or request.should_save
        should_save = (
            is_requested
            or self.step in retention.list_fork_steps(config)
            or self._is_due(self.step, config.checkpoint_every)
        )
        should_pause = should_save or self._is_due(self.step, config.eval_every)
        # On an accelerator, a step's metrics are fetched while the next step runs.
        lag = 0 if should_pause or is_warmup else hardware.get_dispatch_depth()
        self._log_pending_metrics(lag, write_last=not should_pause, is_timed=not is_warmup)
        if request.stop_signal:
            self._save_before_stopping()
            raise_for_signal(request.stop_signal)
        if should_save:
            self._save_checkpoint()
        if should_pause:
            self._evaluate_and_log()
        if should_pause or is_warmup:
            self._throughput.reset()

    def _is_due(self, step: int, interval: int | None) -> bool:
        return step == self.config.steps or bool(interval and step % interval == 0)

    # Metrics.

    def _log_pending_metrics(
        self, lag: int = 0, write_last: bool = True, is_timed: bool = True
    ) -> None:
        while len(self._pending_metrics) > lag:
            step, device_metrics = self._pending_metrics.pop(0)
            self._step_metrics = metrics = _fetch_finite_metrics(step, device_metrics)
            steps_per_second, metrics["train/input_wait"] = self._throughput.record_step()
            speed = metrics["train/images_per_second"] = self.config.batch * steps_per_second
            metrics |= self._compute_utilization(step - 1, speed)
            self._progress.show_step(step, metrics, is_timed)
            is_due = step == 1 or self._is_due(step, self.config.progress_every)
            if is_due and (write_last or step < self.step):
                self._write_record(step, metrics)

    def _evaluate_and_log(self) -> None:
        scores: ScalarMetrics = {}
        if self._is_due(self.step, self.config.eval_every):
            with self._save_on_failure(), self._preemption.allow_immediate_interrupt():
                scores = self._evaluation.evaluate(self.program, self._plan, self.state)
        self._progress.show_evaluation(self.step, scores)
        if self._is_best(scores):
            scores[run_files.IS_BEST_KEY] = 1
            self._save_checkpoint(is_best=True)
        timing = {"train/seconds_saving": self._seconds_saving}
        self._write_record(self.step, self._step_metrics | scores | timing)

    def _write_record(self, step: int, record: ScalarMetrics) -> None:
        self.writer.write(step, record)
        with self._save_on_failure():
            for callback in self._callbacks:
                callback(step, dict(record))

    def _is_best(self, scores: ScalarMetrics) -> bool:
        name, higher_is_better = self.program.selection_metric
        if not math.isfinite(scores.get(name, math.nan)):
            return False
        change = scores[name] - self.writer.best.get(name, math.nan)
        return math.isnan(change) or (change > 0 if higher_is_better else change < 0)

    def write_report(self) -> None:
        """Writes report.html if it is missing or out of date."""
        is_outdated = self.writer.last["step"] > self._first_step
        is_missing = not (self.workdir / run_files.REPORT_FILE).exists()
        if self.config.report and (is_outdated or is_missing):
            distributed.run_on_primary(lambda: artifacts.write_report(self.workdir))

    # Checkpoints.

    def _save_checkpoint(self, is_best: bool = False) -> None:
        if self._saved_step == self.step:
            return
        start_time = time.perf_counter()
        self.writer.flush()  # The log may lack only the checkpoint's own record.
        allocator.release_freed_memory()  # Saving cannot reuse scratch memory for its copy.
        best_steps = self.writer.best_steps + [self.step] * is_best
        preserved_steps = retention.list_preserved_steps(self.config, best_steps)
        trees, description = self.state.to_trees(), self.program.description
        self._saver.save(self.step, trees, description, self._step_metrics, preserved_steps)
        self._saved_step = self.step
        self._seconds_saving += time.perf_counter() - start_time
        self._preemption.reset_timer()

    def _save_before_stopping(self) -> None:
        self._log_pending_metrics()
        if self.step:
            log_info(f"Stopping at step {self.step}. The same command resumes from there.")
        self._save_checkpoint()

    @contextlib.contextmanager
    def _save_on_failure(self) -> Iterator[None]:
        """Saves after an error in the data or a callback. One host of several cannot save alone."""
        try:
            yield
        except BaseException:
            if distributed.is_single_process():
                self._save_before_stopping()
            raise


def _fetch_finite_metrics(step: int, metrics: Metrics) -> ScalarMetrics:
    scalars = {f"train/{name}": float(value) for name, value in jax.device_get(metrics).items()}
    for name, value in scalars.items():
        if not math.isfinite(value):
            raise UserError(
                f"{name} is {value} at step {step}, so the run stopped; checkpoints from before "
                "it are kept. Try a lower base_lr or more warmup_steps, in a new workdir."
            )
    return scalars
