"""Train or fine-tune a model. The same command again resumes it."""

import argparse
from collections.abc import Sequence

import vit_jax
from vit_jax.cli import distributed, output
from vit_jax.errors import UserError

_MAX_SIMULATED_DEVICES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --config=CONFIG[:ARGS] --workdir=DIR [--config.FIELD=VALUE ...]"
    parser.epilog = "Example: %(prog)s --config=finetune --config.dataset=photos --workdir=runs/a"
    parser.add_argument(
        "--config",
        required=True,
        help="a file, or one that ships: finetune, pretrain, vit:b16,cifar10",
    )
    parser.add_argument("--workdir", metavar="DIR", help="the run's directory, local or gs://")
    parser.add_argument(
        "--dry-run", action="store_true", help="print the config, FLOPs, mesh and memory, and stop"
    )
    parser.add_argument("--devices", metavar="N", type=int, help="plan a dry run for N devices")
    distributed.add_arguments(parser)


def parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Reads --config.a=1, --config.a 1, and for booleans --config.a and --noconfig.a."""
    overrides, remaining = {}, list(arguments)
    while remaining:
        flag, equals, value = remaining.pop(0).partition("=")
        if flag.startswith("--noconfig.") and not equals:
            value = "false"
        elif not flag.startswith("--config."):
            raise UserError(f"Unknown argument {flag}. Set a field as --config.FIELD=VALUE.")
        elif not equals:
            value = remaining.pop(0) if remaining and remaining[0][:2] != "--" else "true"
        overrides[flag.partition(".")[2]] = value
    return overrides


def run(options: argparse.Namespace) -> None:
    if options.dry_run:
        return _print_dry_run(options)
    if options.devices is not None:
        raise UserError("--devices is for --dry-run. A run uses all the devices that JAX sees.")
    if not options.workdir:
        raise UserError("Name the run's directory with --workdir=DIR.")
    record = vit_jax.train(vit_jax.read_config(options.config, options.overrides), options.workdir)
    if options.json:
        return output.print_json(record)
    scores = {
        split: {x.removeprefix(prefix): y for x, y in record.items() if x.startswith(prefix)}
        for split, prefix in {"validation": "val/", "test": "eval/"}.items()
        if f"{prefix}count" in record
    }
    if scores:
        output.print_scores(scores, "split")


def _print_dry_run(options: argparse.Namespace) -> None:
    from vit_jax import process
    from vit_jax.fields import flatten_fields

    if options.devices is not None:
        if options.distributed or not 1 <= options.devices <= _MAX_SIMULATED_DEVICES:
            raise UserError(
                f"--devices takes 1 to {_MAX_SIMULATED_DEVICES}, without --distributed."
            )
        process.simulate_devices(options.devices)
    from vit_jax.training import summary

    config = vit_jax.read_config(options.config, options.overrides)
    if options.devices and not config.device_memory_gb:
        raise UserError("--devices needs their size, as in --config.device_memory_gb=80.")
    plan = vit_jax.plan_training(config)
    if options.json:
        return output.print_json(plan)
    fields = flatten_fields(plan["config"]).items()
    output.print_table({"field": "left", "value": "left"}, ([x, str(y)] for x, y in fields))
    flops = f"{plan['forward_flops']:.3g} per image forward, {plan['training_flops']:.3g} to train"
    print("", summary.format_model(plan), f"FLOPs:  {flops}", summary.format_plan(plan), sep="\n")
