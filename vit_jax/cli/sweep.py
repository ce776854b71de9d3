"""Run an experiment's trials and write its report. Rerun the command to resume."""

import argparse
from typing import Any

import vit_jax
from vit_jax.cli import output
from vit_jax.errors import UserError

_SLURM_FLAGS = {
    "partition": (str, "default: the cluster's"),
    "time": (int, "minutes until a trial saves and is queued again; default: 240"),
    "nodes": (int, "default: 1"),
    "gpus": (int, "on each node; default: none"),
    "cpus": (int, "for each GPU, or each node with none; default: the cluster's"),
}
_DISPLAYED_METRICS = ("val/top1", "eval/top1", "fewshot/5shot", "images_per_second")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "--config.FIELD=VALUE sets a field in every trial."
    parser.add_argument(
        "experiment", metavar="EXPERIMENT", help="a file, or a bundled one: scaling, transfer, ..."
    )
    parser.add_argument("--workdir", metavar="DIR", help="the sweep's directory")
    parser.add_argument(
        "--scale", choices=["smoke", "small", "paper"], default="small", help="default: small"
    )
    parser.add_argument(
        "--set",
        dest="choices",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="an option of the experiment, such as data=DIRECTORY",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="list the trials, their cost and their inputs"
    )
    parser.add_argument(
        "--throughput",
        metavar="FLOPS|measure",
        help="for a dry run's device-hours: one device's training FLOP/s, such as 3e14",
    )
    parser.add_argument(
        "--parallel",
        metavar="N",
        type=int,
        help="trials at a time, which divide the GPUs or cores; default: 1, or on Slurm all",
    )
    group = parser.add_argument_group("Slurm", "Each trial is a job. SBATCH_* variables apply too.")
    group.add_argument("--slurm", action="store_true", help="submit the trials, and wait for them")
    for name, (value_type, help_text) in _SLURM_FLAGS.items():
        group.add_argument(f"--{name}", type=value_type, help=help_text)


def run(options: argparse.Namespace) -> int:
    for choice in (x for x in options.choices if "=" not in x):
        raise UserError(f"Write --set NAME=VALUE, not --set {choice}.")
    slurm = {name: x for name in _SLURM_FLAGS if (x := getattr(options, name)) is not None}
    if slurm and not options.slurm:
        raise UserError(f"--{next(iter(slurm))} needs --slurm.")
    sweep_options = {
        "scale": options.scale,
        "options": dict(choice.split("=", 1) for choice in options.choices),
        "overrides": options.overrides,
    }
    if options.dry_run:
        from vit_jax.fields import parse_literal

        throughput = parse_literal(options.throughput)
        plan = vit_jax.plan_sweep(options.experiment, throughput=throughput, **sweep_options)
        _print_plan(plan, options.json)
        return 0
    if options.throughput:
        raise UserError("--throughput needs --dry-run.")
    if not options.workdir:
        raise UserError("Name the sweep's directory with --workdir=DIR.")
    sweep_options |= {"parallel": options.parallel, "imports": options.imports}
    trials = vit_jax.sweep(
        options.experiment, options.workdir, slurm=slurm if options.slurm else None, **sweep_options
    )
    _print_trials(trials, options.json)
    return int(any(trial["state"] not in ("finished", "stopped") for trial in trials))


def _print_plan(plan: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return output.print_json(plan)
    rows = (
        [x["name"], f"{x['parameters']:,}", f"{x['steps']:,}", f"{x['flops']:.3g}"]
        for x in plan["trials"]
    )
    columns = dict.fromkeys(("parameters", "steps", "FLOPs"), "right")
    output.print_table({"trial": "left"} | columns, rows)
    print(f"{len(plan['trials']):,} trials, {plan['flops']:.3g} FLOPs of training in all.")
    print(f"Checkpoints need up to {plan['disk_bytes'] / 1e9:.4g} GB.")
    if "device_hours" in plan:
        print(f"Training steps take {plan['device_hours']:.4g} device-hours.")
    if plan["inputs"]:
        print()
        rows = ([x["kind"], x["name"], x["state"]] for x in plan["inputs"])
        output.print_table(dict.fromkeys(("input", "name", "state"), "left"), rows)


def _print_trials(trials: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        return output.print_json(trials)
    metric_names = [
        name for name in _DISPLAYED_METRICS if any(name in trial["results"] for trial in trials)
    ]

    def format_cell(results: dict[str, float], name: str) -> str:
        return format(results[name], ".2%" if "/" in name else ",.1f") if name in results else ""

    rows = (
        [x["name"], x["state"], *(format_cell(x["results"], name) for name in metric_names)]
        for x in trials
    )
    output.print_table(
        {"trial": "left", "state": "left"} | dict.fromkeys(metric_names, "right"), rows
    )
