"""The arguments that several commands share."""

import argparse
from typing import Any

import vit_jax


def add_weights_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run's directory, a checkpoint, a Hugging Face or timm id or directory, or an .npz",
    )
    parser.add_argument(
        "--weights",
        choices=["last", "best", "average"],
        help="of a run; default: the run's `weights` setting",
    )
    parser.add_argument("--image-size", metavar="N|HxW", help="default: the model's own")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_weights_arguments(parser)
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32"
    )
    parser.add_argument("--batch", metavar="N", type=int, help="the batch size")


def add_fast_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fast", action="store_true", help="8-bit matmuls and token merging; approximate"
    )
    parser.add_argument(
        "--fast-level", metavar="L", type=float, help="from 0 (exact) to 1 (fastest); --fast is 0.7"
    )


def apply_fast_options(model: Any, options: argparse.Namespace) -> Any:
    if options.fast_level is not None:
        return vit_jax.accelerate(model, options.fast_level)
    return vit_jax.accelerate(model) if options.fast else model


def load_model(options: argparse.Namespace) -> Any:
    return vit_jax.load(
        options.model, image_size=options.image_size, dtype=options.dtype, weights=options.weights
    )


def add_dataset_arguments(parser: argparse.ArgumentParser, with_split: bool = True) -> None:
    parser.add_argument(
        "dataset",
        metavar="DATASET",
        help="an image directory, a TFDS name, or CSV, tar, Parquet, .npz, IDX or packed files",
    )
    if with_split:
        parser.add_argument("--split", metavar="S", help="such as test, all, or 'train[:10%%]'")
    parser.add_argument("--tfds-data-dir", metavar="DIR", help="where TFDS keeps its datasets")


def get_dataset_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("split", "batch", "tfds_data_dir")}
