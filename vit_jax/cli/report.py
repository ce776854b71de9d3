"""Write a page, tables and figures for a run, several runs or a sweep."""

import argparse

import vit_jax
from vit_jax.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directories", metavar="DIR", nargs="+", help="a run's directory, or a sweep's"
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        help="a new directory; default: DIR itself, or 'comparison' for several",
    )
    parser.add_argument("--figures", choices=["png", "pdf"], default="png", help="default: png")
    parser.add_argument("--title", help="of the page, and of figures that no view names")


def run(options: argparse.Namespace) -> None:
    page = vit_jax.report(
        options.directories, options.out, figures=options.figures, title=options.title
    )
    if options.json:
        return output.print_json({"path": str(page)})
    print(f"Wrote {page}, and its tables and figures in {page.with_suffix('')}.")
