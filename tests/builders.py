"""Builders of small models, configs and image directories, and shared test helpers."""

import dataclasses
import json
import os
import shutil
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from vit_jax.data.transforms.preprocessing import Preprocessing
from vit_jax.models import weights
from vit_jax.models.description import Description
from vit_jax.workdir import read_metrics

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
TINY = dict(depth=2, width=16, mlp_width=32, heads=2)
STOCHASTIC_OVERRIDES = {"model.dropout": 0.1, "model.stochastic_depth": 0.1, "model.depth": 2}
STOCHASTIC_OVERRIDES |= {"pp.random_crop": "inception", "pp.flip": True, "pp.augment": "deit"}
TIMM_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def create_random_model(name="ViT-Ti/4", seed=0, **overrides):
    """Creates a model in which no weight is 0 or 1, so that a mismapped weight is detected."""
    structure, shapes = weights.get_abstract_model(Description.from_name(name, **overrides))
    rng = np.random.default_rng(seed)

    def sample_weight(name, shape):
        stddev = np.prod(shape[:-1]) ** -0.5 if name.endswith("kernel") else 0.1
        return rng.normal(name.endswith(("scale", "variance")), stddev, shape).astype(np.float32)

    return structure(
        {name: jnp.asarray(sample_weight(name, x.shape)) for name, x in shapes.items()}
    )


SMALL_MODELS = {
    "vit": ("ViT-Ti/8", TINY | dict(depth=12)),  # Lexicographic block order differs at 12.
    "mean": ("ViT-Ti/8", TINY | dict(pool="mean", gelu="exact", norm_epsilon=1e-3, channels=1)),
    "wide": ("ViT-Ti/8", TINY | dict(image_size=(16, 40), channels=10, mlp_width=23)),
    "sincos": ("ViT-Ti/8", TINY | dict(positions="sincos")),
    "tanh-head": ("ViT-Ti/8", TINY | dict(pre_logits=True)),
    "headless": ("ViT-Ti/8", TINY | dict(pre_logits=True, num_classes=0)),
    "distilled": ("DeiT-Ti/8-distilled", TINY | dict(initial_deviation=None)),
    "hybrid": ("R26+ViT-S/32", TINY | dict(units=(2, 1), stem_width=32)),
    "bit": ("BiT-R50x1", dict(units=(2, 1), stem_width=32)),
}


_TINY_MLP = dict(depth=2, width=16, mlp_width=32, patch_size=4)
_TINY_CONV_STEM = TINY | dict(patch_size=4, stem_width=8)
_TINY_PYRAMID = dict(depths=(2, 1), widths=(8, 16), heads=(2, 4), mlp_ratios=(2, 3), patch_size=2)
_TINY_RESNET = dict(units=(1, 1), stem_width=8)
_TINY_LOCAL_ATTENTION = _TINY_RESNET | dict(heads=2, window=3)
_TINY_SAN = dict(units=(1, 1), stem_width=32, window=3)
FAMILIES = {
    "ViT-Ti/4": TINY,
    "AxialViT-Ti/4": TINY | dict(depth=1),
    "R26+ViT-S/32": TINY | dict(depth=1, units=(1,), stem_width=32),
    "BiT-R50x1": dict(units=(1,), stem_width=32),
    "ResNet-18": dict(units=(3, 1), stem_width=8),  # Two identical units exercise `scan`.
    "Mixer-S/16": _TINY_MLP | dict(token_mlp_width=12),
    "gMLP-Ti/16": _TINY_MLP,
    "FNet-B/16": _TINY_MLP,
    "Swin-T": _TINY_PYRAMID | dict(window=3),
    "PVT-Tiny": _TINY_PYRAMID | dict(reductions=(2, 1)),
    "CvT-13": _TINY_PYRAMID | dict(depths=(1, 1)),
    "T2T-ViT-7": _TINY_CONV_STEM | dict(depth=1),
    "CeiT-T": _TINY_CONV_STEM,
    "DeepViT-S": _TINY_CONV_STEM | dict(reattending=1),
    "Perceiver": dict(latents=5, width=16, heads=2, reads=3, depth=1, bands=2, resolution=16),
    "NL-ResNet-50": _TINY_RESNET,
    "CC-ResNet-50": _TINY_RESNET,
    "SASA-ResNet-26": _TINY_LOCAL_ATTENTION,
    "LR-Net-26": _TINY_LOCAL_ATTENTION,
    "AA-ResNet-50": _TINY_RESNET | dict(heads=2),
    "SAN10-pairwise": _TINY_SAN,
    "SAN10-patchwise": _TINY_SAN,
    "AxialResNet-S": _TINY_RESNET | dict(heads=2),
}


def create_small_family_model(name, **overrides):
    """Creates a small random model of the family `name`, a key of `FAMILIES`."""
    return create_random_model(
        name, **dict(image_size=16, num_classes=10) | FAMILIES[name] | overrides
    )


def create_small_model(kind, **overrides):
    """Creates a model from `SMALL_MODELS`, with class names and non-default preprocessing."""
    name, defaults = SMALL_MODELS[kind]
    model = create_random_model(name, **dict(image_size=32, num_classes=3) | defaults | overrides)
    names = ("tabby, cat", "Größe [x]", "3")[: model.spec.num_classes]
    preprocessing = Preprocessing((0.4,), (0.25,), "short-side", 0.8, "bicubic")
    model.description = dataclasses.replace(
        model.description, class_names=names, preprocessing=preprocessing
    )
    return model


def get_tiny_overrides(**overrides):
    """Returns the fields of a short training run on `digits`, by dotted name."""
    model = {f"model.{name}": value for name, value in (TINY | {"depth": 1}).items()}
    fields = {"dataset": "digits", "model.name": "ViT-Ti/4", "pp.crop": 8, "pp.flip": False}
    fields |= {"pp.random_crop": "none", "batch": 16, "total_steps": 6, "base_lr": 3e-3}
    return fields | model | {"dtype": "float32", "progress_every": 1, "report": False} | overrides


def create_tiny_config(**overrides):
    """Returns the fields of a short training run on `digits`, as a nested config."""
    config = {}
    for dotted_name, value in get_tiny_overrides(**overrides).items():
        *groups, name = dotted_name.split(".")
        (config.setdefault(groups[0], {}) if groups else config)[name] = value
    return config


def mark_slow_except(fast_cases, cases):
    """Marks `cases` outside `fast_cases` as slow, because each one compiles for seconds."""
    return [x if x in fast_cases else pytest.param(x, marks=pytest.mark.slow) for x in cases]


def format_config_flags(fields):
    return [f"--config.{name}={value}" for name, value in fields.items()]


def write_config(directory, **overrides):
    file = directory / "tiny.py"
    file.write_text(f"def get_config():\n    return {create_tiny_config(**overrides)!r}\n")
    return file


def write_images(root, counts, size=(8, 8), seed=0):
    """Writes `counts[directory]` images to each directory. Each class has a distinct brightness."""
    rng = np.random.default_rng(seed)
    classes = sorted({directory.split("/")[-1] for directory in counts})
    for directory, count in counts.items():
        (root / directory).mkdir(parents=True, exist_ok=True)
        brightness = 200 * classes.index(directory.split("/")[-1]) // max(len(classes) - 1, 1)
        for index in range(count):
            pixels = brightness + rng.integers(50, size=(*size, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / directory / f"{index}.png")
    return root


def read_metric_records(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def read_train_losses(workdir):
    return [record["train/loss"] for record in read_metric_records(workdir)]


def get_numpy_weights(model):
    return {name: np.asarray(x) for name, x in weights.split_model(model)[1].items()}


def assert_weights_bitwise_equal(model, expected_model):
    actual, expected = get_numpy_weights(model), get_numpy_weights(expected_model)
    assert actual.keys() == expected.keys()
    for name in actual:
        assert actual[name].tobytes() == expected[name].tobytes(), name


def wait_for_success(process):
    """Waits for `process`, asserts that it succeeded, and returns its stdout."""
    stdout, stderr = process.communicate(timeout=400)
    assert process.returncode == 0, stderr
    return stdout


def wait_for_step(workdir, step, *processes):
    deadline = time.monotonic() + 300
    while not any(record["step"] >= step for record, _ in read_metrics(workdir)):
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.communicate()
        time.sleep(0.005)


def create_random_pixels(model, batch_size=2, seed=0):
    shape = (batch_size, *model.description.spec.input_shape)
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


def compute_model_logits(model, pixels):
    """Returns the logits, or the features if the model has no head."""
    has_head = model.description.spec.num_classes
    forward = jax.jit(lambda model, pixels: model(pixels) if has_head else model.features(pixels))
    return np.asarray(forward(model, pixels))


def compute_relative_error(actual, expected):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def create_gradient_fn(structure, compiler_options=None):
    """Returns a function from weights and pixels to training gradients and logits."""

    def compute_loss(arrays, pixels):
        logits = structure(arrays)(pixels, jax.random.key(0))
        return -jax.nn.log_softmax(logits)[:, 0].mean(), logits

    return jax.jit(jax.grad(compute_loss, has_aux=True), compiler_options=compiler_options)


def start_chromium():
    """Starts headless Chromium with network access disabled."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = "headless disable-gpu disable-background-networking disable-component-update".split()
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", *["no-sandbox"] * (not os.geteuid())]
    for flag in flags:
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
