"""Run a model on images: their most probable classes, or its task's outputs."""

import argparse
import contextlib
import functools
from typing import Any

import vit_jax
from vit_jax.cli import arguments, output
from vit_jax.errors import UserError
from vit_jax.filesystem import stage_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_fast_arguments(parser)
    parser.add_argument("images", metavar="IMAGE_OR_DIRECTORY", nargs="+")
    parser.add_argument("--top-k", metavar="K", type=int, help="of a classifier; default: 5")
    parser.add_argument("--out", metavar="FILE.csv", help="write a table; must not exist yet")


def run(options: argparse.Namespace) -> None:
    from vit_jax.console import log_info
    from vit_jax.data.sources.listing import find_images

    if options.out and not options.out.lower().endswith(".csv"):
        raise UserError(f"--out must be a .csv file, not {options.out}.")
    paths = find_images(options.images)
    with stage_output(options.out) if options.out else contextlib.nullcontext() as file:
        model = arguments.apply_fast_options(arguments.load_model(options), options)
        predictions, errors = _predict_readable_images(model, paths, options)
        if len(paths) == 1 and errors:
            raise UserError(errors[0])
        readable_paths = [path for index, path in enumerate(paths) if index not in errors]
        records = [
            {"path": path, **(x if isinstance(x, dict) else {"predictions": x})}
            for path, x in zip(readable_paths, predictions, strict=True)
        ]
        if file:
            from vit_jax.reports.csv_files import write_csv

            write_csv(file, *_tabulate_records(records))
    if options.json:
        for record in records:
            output.print_json(record)
    elif options.out:
        print(f"Wrote {options.out}: {len(records):,} images.")
    elif records:
        _print_records(records)
    for index in sorted(errors):
        log_info(errors[index])
    if errors:
        raise UserError(f"{len(errors):,} of {len(paths):,} images, listed above, cannot be read.")


def _predict_readable_images(
    model: Any, paths: list[str], options: argparse.Namespace
) -> tuple[list[Any], dict[int, str]]:
    """Returns the readable images' predictions, and the others' error messages by index."""
    from vit_jax.data.dataset import Split
    from vit_jax.data.integrity import find_unreadable_images
    from vit_jax.evaluation.runner import preprocess_image

    def predict_except(errors: dict[int, str]) -> list[Any]:
        readable_paths = [path for index, path in enumerate(paths) if index not in errors]
        return vit_jax.predict(model, readable_paths, top_k=options.top_k, batch=options.batch)

    split = Split(len(paths), lambda index: {"image": paths[index]})
    errors = find_unreadable_images(split)
    try:
        return predict_except(errors), errors
    except UserError as error:
        if not str(error).startswith("Cannot read"):
            raise
    # Only a full decode finds corruption behind a valid header.
    errors = find_unreadable_images(split, functools.partial(preprocess_image, model.description))
    return predict_except(errors), errors


def _tabulate_records(records: list[dict[str, Any]]) -> tuple[list[str], list[list[Any]]]:
    """Returns the columns and the rows. A classifier has a row for each image and class."""
    rows = []
    for record in records:
        if "predictions" in record:
            rows += [{"path": record["path"], **x} for x in record["predictions"]]
        elif isinstance(record.get("values"), dict):
            rows.append({"path": record["path"], **record["values"]})
        else:
            rows.append(record)
    columns = list(rows[0]) if rows else ["path"]
    return columns, [[row.get(name) for name in columns] for row in rows]


def _print_records(records: list[dict[str, Any]]) -> None:
    if "predictions" in records[0]:
        ranked = (
            [record["path"] if rank == 0 else "", f"{x['probability']:.2%}", x["label"]]
            for record in records
            for rank, x in enumerate(record["predictions"])
        )
        output.print_table({"image": "left", "probability": "right", "class": "left"}, ranked)
        return
    columns, rows = _tabulate_records(records)
    cells = ([f"{x:.6g}" if isinstance(x, float) else str(x) for x in row] for row in rows)
    output.print_table({"image": "left"} | dict.fromkeys(columns[1:], "right"), cells)
