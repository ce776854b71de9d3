"""Counts timm's pretrained `VisionTransformer` and `Eva` names that load, and checks their outputs.

    python -m benchmarks.timm_coverage [--only TEXT]

It downloads nothing. Each name is built with its own config, head count and resolution, at a
reduced depth and width, with every parameter randomized. One name per architecture is also run.
"""

import argparse
import collections
import json
import re
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import timm
import torch
from safetensors.numpy import save_file
from timm.models import Eva, VisionTransformer, save_for_hf

import vit_jax
from vit_jax.console import console

_TOLERANCE = 1e-4
_DEPTH, _HEAD_WIDTH = 2, 8
# timm cannot build these at a reduced size, so only their rejection by name is checked.
_FIXED_SIZE = re.compile("sapiens2|vitamin|_mci_")


class _Intercepted(Exception):
    """Carries the class and the arguments that timm would construct."""


def get_constructor(architecture: str) -> tuple[type, dict[str, Any]] | None:
    """Returns the class and arguments of a ViT-like architecture, without building it."""

    def intercept(model_class: type, variant: str, pretrained: bool, **arguments: Any) -> None:
        raise _Intercepted(model_class, arguments)

    for module in ("vision_transformer", "vision_transformer_hybrid", "deit", "eva", "vitamin"):
        if timm.models.is_model_in_modules(architecture, [module]):
            with mock.patch(f"timm.models.{module}.build_model_with_cfg", intercept):
                try:
                    timm.create_model(architecture)
                except _Intercepted as call:
                    return call.args if issubclass(call.args[0], VisionTransformer | Eva) else None
    return None


def save_random_model(name: str, directory: Path, **overrides: Any) -> torch.nn.Module:
    """Saves a reduced copy of the timm model `name` as timm publishes it, and returns it."""
    constructor = get_constructor(name.partition(".")[0])
    assert constructor
    arguments = constructor[1]
    reduced = {"depth": _DEPTH, "embed_dim": _HEAD_WIDTH * arguments.get("num_heads", 12)}
    if "GluMlp" in str(arguments.get("mlp_layer")):
        reduced["mlp_ratio"] = 4  # It requires an even hidden width.
    model = timm.create_model(name, **reduced | overrides).eval()
    for parameter_name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and not parameter_name.endswith("bias")
        is_kernel = parameter.ndim > 1 and parameter_name.endswith("weight")
        std = parameter[0].numel() ** -0.5 if is_kernel else 0.3
        parameter.data.normal_(float(is_scale), std)
    save_for_hf(model, directory, model_args=reduced | overrides, safe_serialization=True)
    return model


def compute_difference(model: Any, reference: torch.nn.Module) -> float:
    """Returns the largest difference between the logits or, without a head, the features."""
    pixels = np.random.default_rng(0).normal(size=(1, *model.spec.input_shape)).astype("f")
    with torch.no_grad():
        expected = reference(torch.tensor(pixels).permute(0, 3, 1, 2)).numpy()
    forward = jax.jit(lambda model, x: model(x) if model.spec.num_classes else model.features(x))
    return float(np.abs(forward(model, pixels) - expected).max())


def _check_name(name: str, should_run: bool) -> tuple[str, float]:
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        if _FIXED_SIZE.search(name):
            config = {"architecture": timm.models.get_arch_name(name)}
            (directory / "config.json").write_text(json.dumps(config))
            save_file({}, directory / "model.safetensors")
            reference = None
        else:
            reference = save_random_model(name, directory)
        try:
            model = vit_jax.load(directory)
        except vit_jax.UserError as error:
            print(f"{name}: {error}", flush=True)
            return "rejected", 0
        difference = compute_difference(model, reference) if should_run and reference else 0
    if not difference <= _TOLERANCE:
        print(f"{name}: WRONG by {difference:.2g}", flush=True)
        return "wrong", difference
    return "loaded", difference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="part of a name")
    only, console.quiet = parser.parse_args().only, True
    torch.manual_seed(0)
    names_by_architecture = collections.defaultdict(list)
    for name in timm.list_pretrained(f"*{only}*"):
        names_by_architecture[name.partition(".")[0]].append(name)
    results = [
        _check_name(name, should_run=index == 0)
        for architecture, names in names_by_architecture.items()
        if get_constructor(architecture)
        for index, name in enumerate(names)
    ]
    counts = collections.Counter(outcome for outcome, _ in results)
    print(f"timm {timm.__version__}, {len(results)} names: {dict(counts)}")
    print(f"Largest difference: {max(difference for _, difference in results):.2g}")
    raise SystemExit(bool(counts["wrong"]))


if __name__ == "__main__":
    main()
