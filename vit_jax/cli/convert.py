"""Write a model in another format, or at another size."""

import argparse

import vit_jax
from vit_jax.cli import arguments, output

_OPTIONS = (
    "to",
    "weights",
    "image_size",
    "patch_size",
    "window",
    "channels",
    "num_classes",
    "position_resize",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_weights_arguments(parser)
    parser.add_argument("destination", metavar="DEST", help="must not exist yet")
    parser.add_argument(
        "--to",
        choices=["native", "npz", "hf", "timm", "onnx", "stablehlo"],
        help="default: npz or onnx by DEST's suffix, or else native",
    )
    parser.add_argument("--patch-size", metavar="N", type=int)
    parser.add_argument("--window", metavar="N", type=int, help="of a Swin, or of local attention")
    parser.add_argument("--channels", metavar="N", type=int)
    parser.add_argument("--num-classes", metavar="N", type=int, help="a zero head; 0 for none")
    parser.add_argument(
        "--position-resize",
        choices=["bilinear-corners", "bicubic", "bicubic-antialias"],
        help="default: that of the weights' source (Google, transformers or timm, in this order)",
    )


def run(options: argparse.Namespace) -> None:
    keywords = {name: getattr(options, name) for name in _OPTIONS}
    result = vit_jax.convert(options.model, options.destination, **keywords)
    if options.json:
        return output.print_json(result)
    print(f"Wrote {result['path']} ({result['format']}).", *result["notes"], sep="\n")
    print(f"Its outputs differ from the source's by {result['difference']:.2g} on a sample input.")
