"""Plot attention maps, patch filters, position embeddings and receptive fields."""

import argparse
from pathlib import Path

import vit_jax
from vit_jax.cli import arguments, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    parser.add_argument("images", metavar="IMAGE_OR_DIRECTORY", nargs="+")
    parser.add_argument("--out", metavar="DIR", required=True, help="a new directory")


def run(options: argparse.Namespace) -> None:
    from vit_jax.data.sources.listing import find_images

    paths = find_images(options.images)
    arrays = vit_jax.inspect(arguments.load_model(options), paths, options.out, batch=options.batch)
    page = Path(options.out, "report.html")
    if options.json:
        return output.print_json({"path": str(page), "arrays": list(arrays)})
    print(f"Wrote {page}, with its figures and arrays beside it.")
