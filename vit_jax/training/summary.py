"""Summarizes a run's data, model and memory plan, for the log and for `--dry-run`."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax.data.assignment import FILE_NAME, SplitAssignment
from vit_jax.errors import format_truncated_list
from vit_jax.models.lora import is_adapter
from vit_jax.models.weights import is_statistic
from vit_jax.runtime import sharding
from vit_jax.training import parameter_groups
from vit_jax.training.class_balance import format_imbalance
from vit_jax.training.compilation import CompiledStep
from vit_jax.training.config import TrainConfig
from vit_jax.training.data import TrainingData
from vit_jax.training.evaluation import SPLIT_NAMES
from vit_jax.training.feature_cache import find_cache_obstacle
from vit_jax.training.memory_planner import get_memory_limit
from vit_jax.training.phases import Phase
from vit_jax.training.program import TrainProgram


def summarize_model(program: TrainProgram) -> dict[str, Any]:
    weights, spec = program.abstract_state.weights, program.description.spec
    trainable = parameter_groups.list_trainable(program.config, weights)
    return {
        "family": program.description.family,
        "parameters": sum(
            x.size for name, x in weights.items() if not (is_statistic(name) or is_adapter(name))
        ),
        "trained_parameters": sum(weights[name].size for name in trainable),
        "image_size": spec.image_size,
        "dtype": spec.dtype,
    }


def summarize_plan(compiled: CompiledStep) -> dict[str, Any]:
    program, plan = compiled.program, compiled.plan
    return {
        "steps": program.config.steps,
        "warmup_steps": program.config.warmup_steps,
        "batch": program.config.batch,
        "phases": [_summarize_phase(phase) for phase in program.phases],
        "accum_steps": plan.accum_steps,
        "remat": plan.remat,
        "scan": plan.scan,
        "device": jax.local_devices()[0].device_kind,
        "mesh": dict(program.mesh.shape),
        "state_bytes_per_device": sharding.count_bytes_per_device(program.abstract_state),
        "bytes_per_device": compiled.bytes_per_device,
        "device_bytes": get_memory_limit(program.config),
    }


def format_data(data: TrainingData, config: TrainConfig, workdir: Path) -> str:
    held_out = "".join(f", {len(x):,} {SPLIT_NAMES[prefix]}" for prefix, x in data.held_out.items())
    classes = f" of {len(data.class_names):,} classes" if data.class_names else ""
    epochs, pp = config.steps * config.batch / len(data.train), config.pp
    lines = [
        f"Data:   {len(data.train):,} training{held_out} images{classes}; {epochs:,.2f} epochs",
        f"        {data.dataset.name}: pp.train={pp.train}, pp.val={pp.val}, pp.test={pp.test}",
    ]
    if data.class_names:
        names = list(data.class_names)
        if data.automatic_splits and not data.multi_label:
            labels = np.concatenate([x["label"] for x in data.automatic_splits.values()])
            names = [f"{x} ({np.sum(labels == i):,})" for i, x in enumerate(names[:6])] + names[6:]
        lines.append(f"        Classes: {format_truncated_list(names, 6)}")
        if not data.multi_label and (workdir / FILE_NAME).exists():
            labels = SplitAssignment.read(workdir / FILE_NAME).used["train"]["label"]
            lines += filter(None, [format_imbalance(config, labels, data.class_names)])
    return "\n".join(lines)


def format_model(summary: dict[str, Any]) -> str:
    total, trainable = summary["parameters"], summary["trained_parameters"]
    parameters = f"{total:,} parameters" + (
        f" ({trainable:,} trained)" if trainable < total else ""
    )
    size = "{}x{}".format(*summary["image_size"])
    return f"Model:  {summary['family']}, {parameters}, {size} px, {summary['dtype']}"


def format_feature_cache(program: TrainProgram) -> str:
    if obstacle := find_cache_obstacle(program):
        return f"        Features are computed in every step, because {obstacle}."
    views = " and of its mirror image" if program.config.pp.flip else ""
    return f"        The features of each image{views} are computed once."


def format_plan(summary: dict[str, Any]) -> str:
    accum_steps = summary["accum_steps"]
    options = f" in {accum_steps} micro-batches" if accum_steps > 1 else ""
    options += "".join(f", with {name}" for name in ("remat", "scan") if summary[name])
    lines = [f"Plan:   {summary['steps']:,} steps of {summary['batch']:,} images{options}"]
    for phase in summary["phases"] if len(summary["phases"]) > 1 else ():
        rate = phase["patch_dropout"]
        dropout = f", dropping {rate:.0%} of the patches" if rate else ""
        size = "{}x{}".format(*phase["image_size"])
        lines.append(f"        {phase['steps']:,} at {size} px{dropout}")
    if summary["warmup_steps"] >= summary["steps"]:
        lines.append(f"        It ends inside its {summary['warmup_steps']:,} warmup_steps.")
    replicas, fsdp = summary["mesh"].values()
    names = ("bytes_per_device", "device_bytes", "state_bytes_per_device")
    required, limit, state = (summary[name] / 2**30 for name in names)
    axes = f", as {replicas} replicas x {fsdp} fsdp" if replicas * fsdp > 1 else ""
    lines.append(f"Mesh:   {replicas * fsdp} x {summary['device']}{axes}")
    lines.append(f"Memory: {required:.2f} of {limit:.1f} GiB per device, {state:.2f} of it state")
    return "\n".join(lines)


def _summarize_phase(phase: Phase) -> dict[str, Any]:
    spec = phase.description.spec
    rate = getattr(spec, "patch_dropout", 0)
    return {"steps": len(phase.steps), "image_size": spec.image_size, "patch_dropout": rate}
