"""Measure accuracy under attacks, shuffling and occlusion, and shape against texture bias."""

import argparse
from pathlib import Path

import vit_jax
from vit_jax.cli import arguments, output

_OPTIONS = ("cue_conflict", "sizes", "count", "pgd_count", "pgd_steps")
_TESTS = {
    "fgsm": "FGSM of size {:g}",
    "pgd": "PGD of size {:g}",
    "shuffled": "{0}x{0} tiles shuffled",
    "hidden": "{:.0%} hidden",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model_arguments(parser)
    arguments.add_dataset_arguments(parser)
    parser.add_argument("--out", metavar="DIR", required=True, help="a new directory")
    parser.add_argument("--cue-conflict", metavar="DIR", help="Geirhos's images, for shape bias")
    parser.add_argument(
        "--sizes",
        metavar="A,B",
        type=parse_floats,
        help="on the 8-bit scale; default: 0.25,0.5,1,2,4",
    )
    parser.add_argument(
        "--count", metavar="N", type=int, help="the maximum number of images; default: 1000"
    )
    parser.add_argument(
        "--pgd-count", metavar="N", type=int, help="of those, for PGD; default: 100"
    )
    parser.add_argument("--pgd-steps", metavar="N", type=int, help="default: 10")


def parse_floats(text: str) -> list[float]:
    return [float(part) for part in text.replace(",", " ").split()]


def run(options: argparse.Namespace) -> None:
    keywords = {name: x for name in _OPTIONS if (x := getattr(options, name)) is not None}
    keywords |= arguments.get_dataset_options(options)
    model = arguments.load_model(options)
    results = vit_jax.robustness(model, options.dataset, options.out, **keywords)
    if options.json:
        return output.print_json(results)
    proportions = {"clean": results.get("clean")}
    for test, name in _TESTS.items():
        proportions |= {name.format(point["level"]): point for point in results.get(test, [])[1:]}
    proportions["shape bias"] = results.get("shape_bias")
    rows = (
        [name, f"{x['share']:.1%}", f"{x['low']:.1%} to {x['high']:.1%}", f"{x['count']:,}"]
        for name, x in proportions.items()
        if x
    )
    output.print_table(
        {"test": "left"} | dict.fromkeys(("result", "95% interval", "images"), "right"), rows
    )
    print(*results["notes"], f"Wrote {Path(options.out, 'report.html')}.", sep="\n")
