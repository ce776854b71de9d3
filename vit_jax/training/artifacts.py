"""Writes the files that describe a run: batch.png, cost.json and report.html."""

import dataclasses
from pathlib import Path

from vit_jax.console import log_info
from vit_jax.filesystem import write_atomically, write_json
from vit_jax.models.cost import estimate_cost
from vit_jax.reports.batch_preview import save_batch_preview
from vit_jax.training.data import TrainingData, create_loader
from vit_jax.training.flops import count_training_flops
from vit_jax.training.phases import Phase
from vit_jax.training.program import TrainProgram
from vit_jax.workdir import BATCH_PREVIEW_FILE, COST_FILE, REPORT_FILE

_PREVIEW_EXAMPLE_COUNT = 24


def write_batch_preview(program: TrainProgram, data: TrainingData, workdir: Path) -> None:
    """Draws the first examples of the first batch, at full resolution."""
    config, task = dataclasses.replace(program.config, workers=1), program.task
    phases = [Phase(range(1), program.description)]
    indices = range(min(config.batch, _PREVIEW_EXAMPLE_COUNT))
    arguments = data.train, range(1), indices, dict, data.sampling_labels
    with create_loader(config, task, phases, *arguments) as batches:
        save_batch_preview(*task.show(next(batches)), workdir / BATCH_PREVIEW_FILE)


def write_cost(program: TrainProgram, workdir: Path) -> None:
    cost = estimate_cost(program.description)
    flops = count_training_flops(program.config, program.description)
    values = {"parameters": cost.parameter_count, "flops_per_image": cost.flops, "flops": flops}
    write_json(workdir / COST_FILE, values)


def write_report(workdir: Path) -> None:
    from vit_jax.reports import page, records, sections  # Matplotlib is slow to import.

    write_atomically(
        workdir / REPORT_FILE,
        page.render_html(sections.build_report(records.read_study([workdir]))),
    )
    log_info(f"Report: {workdir / REPORT_FILE}")
