"""Write a model's features for a dataset, with their labels and paths."""

import argparse

import vit_jax
from vit_jax.cli import arguments, output
from vit_jax.filesystem import stage_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_fast_arguments(parser)
    arguments.add_dataset_arguments(parser)
    parser.add_argument("--out", metavar="FILE.npz", required=True, help="must not exist yet")


def run(options: argparse.Namespace) -> None:
    import numpy as np

    with stage_output(options.out) as path:
        model = arguments.apply_fast_options(arguments.load_model(options), options)
        arrays = vit_jax.embed(model, options.dataset, **arguments.get_dataset_options(options))
        with path.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
    count, width = arrays["features"].shape
    if options.json:
        output.print_json({"path": options.out, "count": count, "width": width})
    else:
        print(f"Wrote {options.out}: {count:,} images, {width:,} features each.")
