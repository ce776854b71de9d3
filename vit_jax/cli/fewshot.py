"""Measure a model's features: a linear classifier on a few images per class, or k-NN."""

import argparse
from typing import Any

import vit_jax
from vit_jax.cli import arguments, output

_COLUMN_FORMATS = {"top1": ".2%", "deviation": ".2%", "count": ","}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_dataset_arguments(parser)
    parser.add_argument("--shots", type=parse_ints, help="default: 1,5,10")
    parser.add_argument("--seeds", metavar="N", type=int, help="support sets; default: 3")
    parser.add_argument("--penalty", metavar="L2", type=float, help="default: 1024")
    parser.add_argument(
        "--knn",
        metavar="K",
        type=int,
        nargs="?",
        const=20,
        help="classify by the K nearest training images instead; K defaults to 20",
    )


def parse_ints(text: str) -> list[int]:
    return [int(number) for number in text.replace(",", " ").split()]


def run(options: argparse.Namespace) -> None:
    keywords = {name: getattr(options, name) for name in ("shots", "seeds", "penalty", "knn")}
    keywords |= arguments.get_dataset_options(options)
    scores: list[Any] = vit_jax.fewshot(arguments.load_model(options), options.dataset, **keywords)
    if options.json:
        return output.print_json(scores)
    rows = ([format(x[name], _COLUMN_FORMATS.get(name, "")) for name in x] for x in scores)
    output.print_table(dict.fromkeys(scores[0], "right"), rows)
