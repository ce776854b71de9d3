"""`extract_features`, for every model family."""

import jax
import numpy as np
import pytest
from builders import (
    FAMILIES,
    TINY,
    create_random_model,
    create_random_pixels,
    create_small_family_model,
    mark_slow_except,
)

from vit_jax import UserError
from vit_jax.checkpoints.resizing import resize_position_tables
from vit_jax.layers import hooks
from vit_jax.models import weights

FIXED_SIZE_MODELS = ("Mixer-S/16", "gMLP-Ti/16")
# One for each kind of size-dependent state: position tables, windows and relative offsets.
QUICK_MODELS = ("ViT-Ti/4", "CeiT-T", "Swin-T", "PVT-Tiny", "AA-ResNet-50", "AxialResNet-S")


def run_compiled(function, *arguments):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*arguments)


def create_pixels(height, width):
    return np.random.default_rng(0).uniform(-1, 1, (2, height, width, 3)).astype(np.float32)


def resize_model(model, image_size):
    description = model.description.with_spec(image_size=image_size)
    arrays = resize_position_tables(weights.split_model(model)[1], model.spec, description)
    return weights.get_abstract_model(description)[0](arrays)


def get_test_layers(name):
    return () if name == "Perceiver" else (-1, 0)


def get_test_size(name):
    return (16, 16) if name in FIXED_SIZE_MODELS else (32, 48)


def assert_trees_close(actual, expected):
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4 * (1 + abs(y).max())),
        actual,
        expected,
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_feature_maps_are_nhwc_and_scale_with_the_input(name):
    model, layers = create_small_family_model(name), get_test_layers(name)
    height, width = get_test_size(name)
    features = jax.eval_shape(
        lambda x: model.extract_features(x, layers=layers), create_pixels(height, width)
    )
    assert len(features.feature_maps) == len(layers)
    for feature_map in features.feature_maps:
        batch_size, rows, columns, _ = feature_map.shape
        assert (batch_size, rows * width) == (2, columns * height)
    if layers:
        stride = (
            getattr(model.spec, "trunk_stride", 1) if model.spec.stride == 1 else model.spec.stride
        )
        assert features.feature_maps[0].shape[1] == height // stride
    if getattr(model.spec, "pool", None) == "token":
        assert features.prefix_tokens.shape == (2, 1, features.pooled.shape[-1])
    else:
        assert features.prefix_tokens is None
    assert model.spec.image_size == (16, 16)


@pytest.mark.parametrize("name", mark_slow_except(QUICK_MODELS, FAMILIES))
def test_pooled_features_match_those_of_a_resized_checkpoint(name):
    model, size = create_small_family_model(name), get_test_size(name)
    pixels = create_pixels(*size)
    actual = run_compiled(lambda x: x.extract_features(pixels, None, get_test_layers(name)), model)
    expected = run_compiled(lambda x: x.features(pixels), resize_model(model, size))
    assert_trees_close(actual.pooled, expected)


@pytest.mark.parametrize(
    "options",
    [
        dict(positions="learned-2d", positions_added="each"),
        dict(positions_added="each", pool="mean", pre_logits=True),
        dict(positions="sincos", distillation="head"),
        dict(merging=0.25, depth=4),
    ],
)
def test_vit_options_match_a_resized_checkpoint(options):
    model, pixels = create_random_model(image_size=8, **TINY | options), create_pixels(12, 16)
    actual = run_compiled(lambda x: x.extract_features(pixels, layers=(0, -1)), model)
    expected = run_compiled(lambda x: x.features(pixels), resize_model(model, (12, 16)))
    assert_trees_close(actual.pooled, expected)
    assert [x.shape for x in actual.feature_maps] == [(2, 3, 4, 16)] * 2


def test_vit_feature_maps_are_the_requested_block_outputs_under_scan():
    model = create_random_model(image_size=(8, 12), scan=True, **TINY | dict(depth=5))

    def compute_expected(model):
        outputs = []
        with hooks.register_hooks(lambda x, _: outputs.append(x)):
            tokens = model.encode_pixels(create_random_pixels(model))
        return tokens[:, :1], tuple(outputs[i][:, 1:].reshape(2, 2, 3, -1) for i in (4, 1, 1))

    actual = run_compiled(
        lambda x: x.extract_features(create_random_pixels(x), layers=(-1, 1, -4)), model
    )
    expected = run_compiled(compute_expected, model)
    assert_trees_close((actual.prefix_tokens, actual.feature_maps), expected)


@pytest.mark.parametrize("name", mark_slow_except(["ViT-Ti/4"], FAMILIES))
def test_scan_and_remat_preserve_gradients(name):
    pixels = create_pixels(*get_test_size(name))

    def compute_gradients(**options):
        structure, arrays = weights.split_model(create_small_family_model(name, **options))

        def compute_loss(arrays):
            layers = get_test_layers(name)[:1]
            features = structure(arrays).extract_features(pixels, jax.random.key(0), layers)
            return sum((x**2).mean() for x in jax.tree.leaves(features))

        return run_compiled(jax.grad(compute_loss), arrays)

    expected = compute_gradients()
    assert_trees_close(compute_gradients(scan=True, remat=True), expected)
    assert all(np.isfinite(x).all() for x in expected.values())
    assert all(x.any() for path, x in expected.items() if path.endswith("positions"))


def test_batch_norm_statistics_are_updated_at_another_input_size():
    structure, arrays = weights.split_model(create_small_family_model("ResNet-18", units=(1,)))

    def compute_statistics(arrays):
        model = structure(arrays)
        statistics = weights.enable_batch_norm_updates(model, arrays)
        model.extract_features(create_pixels(32, 48))
        return {name: x[...] for name, x in statistics.items()}

    statistics = run_compiled(compute_statistics, arrays)
    assert statistics
    assert all((x != arrays[name]).all() for name, x in statistics.items())


@pytest.mark.parametrize(
    ("name", "overrides", "size", "layers", "message"),
    [
        ("Perceiver", {}, 16, (0,), "no spatial feature maps"),
        ("Mixer-S/16", {}, 32, (), "fixed input size.*16x16, not 32x32"),
        ("gMLP-Ti/16", {}, 32, (), "fixed input size"),
        ("ViT-Ti/4", {"positions": "relative"}, 32, (), "fixed input size"),
        ("ViT-Ti/4", {}, 18, (), "4 does not divide image size 18"),
        ("ViT-Ti/4", {}, 16, (2,), "from -2 to 1, not 2"),
        ("Swin-T", {}, 16, (-3,), "from -2 to 1, not -3"),
        ("ViT-Ti/4", {"patch_dropout": 0.5}, 16, (0,), "Set patch_dropout=0"),
    ],
)
def test_unsupported_requests_raise_user_errors(name, overrides, size, layers, message):
    model = create_small_family_model(name, **overrides)
    with pytest.raises(UserError, match=message):
        model.extract_features(create_pixels(size, size), jax.random.key(0), layers)


def test_input_spec_has_the_batch_size_and_image_shape():
    spec = create_small_family_model("ViT-Ti/4", image_size=(8, 12), channels=1).spec
    assert spec.get_input_spec(5) == jax.ShapeDtypeStruct((5, 8, 12, 1), np.float32)
