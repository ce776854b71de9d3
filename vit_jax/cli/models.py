"""List the architectures, with their size and cost."""

import argparse

import vit_jax
from vit_jax.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", metavar="TEXT", nargs="?", default="", help="part of a name")
    parser.epilog = "Figures are for 1,000 classes. GFLOPs count a multiply-add as two operations."


def run(options: argparse.Namespace) -> None:
    if options.json:
        return output.print_json(vit_jax.list_models(options.text))
    from vit_jax.formats.factory import find_model_names, get_model_summary

    names = find_model_names(options.text)
    width = max(map(len, names))
    print(f"{'name':{width}}     parameters   GFLOPs  G multiply-adds  image size")
    for x in map(get_model_summary, names):  # Tracing is slow, so each row is flushed.
        costs = f"{x['params']:>13,}  {x['gflops']:>7.1f}  {x['gflops'] / 2:>15.1f}"
        print(f"{x['name']:{width}}  {costs}  {x['image_size']!s:>10}", flush=True)
