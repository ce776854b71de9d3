"""Compute a model's metrics on a dataset."""

import argparse
import contextlib
from typing import Any

import vit_jax
from vit_jax.cli import arguments, distributed, output
from vit_jax.errors import UserError, create_conflict_error
from vit_jax.filesystem import stage_output

_PRINTED_LABEL_ERROR_COUNT = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_fast_arguments(parser)
    parser.add_argument(
        "--compare", action="store_true", help="show what --fast costs on this data"
    )
    parser.add_argument(
        "--out", metavar="DIR", help="write per-image and per-class tables; must not exist yet"
    )
    parser.add_argument(
        "--intervals", action="store_true", help="add the confidence intervals to --json"
    )
    parser.add_argument(
        "--label-errors",
        action="store_true",
        help="instead, list the likeliest label errors of the training split",
    )
    arguments.add_dataset_arguments(parser)
    distributed.add_arguments(parser)


def run(options: argparse.Namespace) -> None:
    if options.compare and not options.fast and options.fast_level is None:
        raise UserError("--compare compares --fast with the exact model, so it needs --fast.")
    if options.label_errors and (options.compare or options.intervals):
        raise create_conflict_error("--label-errors", "--compare or --intervals")
    exact, keywords = arguments.load_model(options), arguments.get_dataset_options(options)
    model = arguments.apply_fast_options(exact, options)
    if options.label_errors:
        return _report_label_errors(model, options, keywords)
    keywords |= {"intervals": options.intervals or not options.json}
    scores = vit_jax.evaluate(model, options.dataset, out=options.out, **keywords)
    if not options.compare:
        if options.json:
            return output.print_json(scores)
        return output.print_scores({options.dataset: scores}, "data")
    exact_scores = vit_jax.evaluate(exact, options.dataset, **keywords)
    if options.json:
        return output.print_json({**scores, "exact": exact_scores})
    output.print_scores({"exact": exact_scores, "fast": scores}, "model")
    if "top1" in scores:
        change = 100 * (scores["top1"] - exact_scores["top1"])
        print(f"--fast changes top-1 by {change:+.2f} points.")


def _report_label_errors(model: Any, options: argparse.Namespace, keywords: Any) -> None:
    from vit_jax.inference.label_errors import LabelError
    from vit_jax.reports.csv_files import write_csv

    with stage_output(options.out) if options.out else contextlib.nullcontext() as directory:
        errors = vit_jax.find_label_errors(model, options.dataset, **keywords)
        if directory:
            directory.mkdir()
            rows = (error.values() for error in errors)
            write_csv(directory / "label_errors.csv", LabelError.__annotations__, rows)
    if options.json:
        return output.print_json(errors)
    shown = errors[:_PRINTED_LABEL_ERROR_COUNT]
    output.print_table(
        {"margin": "right", "label": "left", "suggestion": "left", "image": "left"},
        (
            [f"{x['margin']:.2f}", x["label"], x["suggestion"], x["path"] or str(x["index"])]
            for x in shown
        ),
    )
    print(f"Showing {len(shown)} of {len(errors):,} images whose features suggest another class.")
