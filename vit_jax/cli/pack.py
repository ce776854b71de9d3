"""Pack a dataset into a few large shards for fast training."""

import argparse

import vit_jax
from vit_jax.cli import arguments, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_dataset_arguments(parser, with_split=False)
    parser.add_argument("destination", metavar="DEST", help="a new directory")
    parser.add_argument("--size", metavar="N", type=int, help="downscale the shorter side to N px")
    parser.add_argument(
        "--features",
        metavar="A,B",
        type=_parse_names,
        default=(),
        help="also store these columns, such as regression targets or captions",
    )
    parser.add_argument("--skip-unreadable", action="store_true", help="omit unreadable images")


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def run(options: argparse.Namespace) -> None:
    names = "size", "features", "skip_unreadable", "tfds_data_dir"
    pack_options = {name: getattr(options, name) for name in names}
    result = vit_jax.pack(options.dataset, options.destination, **pack_options)
    if options.json:
        return output.print_json(result)
    rows = ([split, f"{count:,}"] for split, count in result["counts"].items())
    output.print_table({"split": "left", "images": "right"}, rows)
