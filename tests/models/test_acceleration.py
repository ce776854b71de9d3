"""`--fast` and `accelerate`."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import (
    TINY,
    compute_model_logits,
    compute_relative_error,
    create_random_model,
    create_random_pixels,
    create_small_model,
    get_numpy_weights,
    mark_slow_except,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import vit_jax
from vit_jax import ops
from vit_jax.layers.token_merging import merge_tokens
from vit_jax.models import weights
from vit_jax.models.cost import estimate_cost


@pytest.mark.parametrize("variant", mark_slow_except(["tanh-head"], ["tanh-head", "hybrid", "bit"]))
def test_level_0_preserves_logits_and_does_not_modify_the_original(variant):
    model = create_small_model(variant, dtype="bfloat16")
    pixels, exact = create_random_pixels(model), vit_jax.accelerate(model, 0)
    np.testing.assert_allclose(
        compute_model_logits(exact, pixels), compute_model_logits(model, pixels), atol=1e-5
    )
    assert {x.dtype for x in get_numpy_weights(model).values()} == {np.dtype("float32")}


@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0.02), ("float8_e4m3fn", 0.06)])
def test_quantized_matmul_is_accurate_for_rows_of_any_magnitude(dtype, tolerance):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(5, 64)) * [[1e-6], [1], [1e6], [-3], [0]]).astype("f")
    kernel = (rng.normal(size=(64, 48)) * rng.uniform(0.01, 10, 48)).astype("f")
    actual = np.asarray(jax.jit(ops.quantized_matmul)(rows, *ops.quantize(kernel, 0, dtype)))
    assert max(map(compute_relative_error, actual[:4], rows[:4] @ kernel)) < tolerance
    assert not actual[4].any()


def test_int8_rounding_matches_numpy():
    x = np.append(np.arange(-127, 127.1, 0.25), 127).astype("f")[None]
    np.testing.assert_array_equal(ops.quantize(x, 1, "int8")[0], np.round(x))


@settings(max_examples=6)
@given(st.integers(1, 30), st.integers(0, 2), st.floats(0, 0.5))
def test_a_merged_token_is_the_weighted_mean_of_its_members(patch_count, prefix_count, fraction):
    rng = np.random.default_rng(patch_count)
    x = rng.normal(size=(2, prefix_count + patch_count, 4)).astype("f")
    sizes = rng.integers(1, 5, x.shape[:2]).astype("f")
    merge = jax.jit(lambda x, sizes: merge_tokens(x, sizes, fraction, prefix_count, "float32"))
    merged, new_sizes, destinations = jax.device_get(merge(x, sizes))
    assert merged.shape[1] == prefix_count + patch_count - min(
        round(fraction * patch_count), patch_count // 2
    )
    np.testing.assert_allclose(merged[:, :prefix_count], x[:, :prefix_count], atol=1e-6)
    for image, destination in np.ndindex(merged.shape[:2]):
        members = destinations[image] == destination
        assert new_sizes[image, destination] == sizes[image, members].sum()
        mean = np.average(x[image, members], 0, sizes[image, members])
        np.testing.assert_allclose(merged[image, destination], mean, atol=1e-5)


@pytest.mark.parametrize("pool", ["token", "mean"])
def test_merging_identical_patches_preserves_logits(pool):
    model = create_random_model(
        "ViT-Ti/4", **TINY | dict(depth=4), image_size=32, positions="none", pool=pool
    )
    # The two patterns cover 1/4 and 3/4 of the image, so merged token sizes affect the result.
    tiles = create_random_pixels(model)[:, :4, :4]
    pixels = np.vstack([np.tile(tiles[0], (2, 8, 1)), np.tile(tiles[1], (6, 8, 1))])[None]
    merging = model.description.with_spec(merging=0.5)
    merging_model = weights.get_abstract_model(merging)[0](weights.split_model(model)[1])
    np.testing.assert_allclose(
        compute_model_logits(merging_model, pixels), compute_model_logits(model, pixels), atol=1e-4
    )
    assert estimate_cost(merging).flops < 0.6 * estimate_cost(model.description).flops


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("AxialViT-Ti/8", TINY),
        ("ViT-Ti/8", TINY | dict(positions="relative")),
        ("ViT-Ti/8", TINY | dict(positions_added="each")),
        ("ViT-Ti/8", TINY | dict(depth=1)),
        ("BiT-R50x1", dict(units=(1, 1), stem_width=32)),
    ],
)
def test_models_without_token_merging_stay_accurate_at_level_1(name, overrides):
    model = create_random_model(name, image_size=32, **overrides)
    pixels = create_random_pixels(model)
    actual = compute_model_logits(vit_jax.accelerate(model, 1), pixels)
    assert compute_relative_error(actual, compute_model_logits(model, pixels)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["hybrid", "distilled", "headless", "wide"])
def test_every_vit_variant_supports_token_merging(variant):
    model = create_small_model(variant)
    pixels, accelerated = create_random_pixels(model), vit_jax.accelerate(model, 0.4)
    assert accelerated.spec.merging == 0.2
    assert (
        compute_relative_error(
            compute_model_logits(accelerated, pixels), compute_model_logits(model, pixels)
        )
        < 0.3
    )
    assert accelerated.encode_pixels(jnp.asarray(pixels)).shape[1] == model.spec.token_count


def test_eval_reports_the_accuracy_change_of_fast_and_is_exact_by_default(digits_run, cli):
    exact = json.loads(cli("eval", digits_run, "digits", "--json"))
    comparison = json.loads(cli("eval", digits_run, "digits", "--fast", "--compare", "--json"))
    assert comparison["exact"] == exact
    assert comparison["loss"] != exact["loss"]
    assert comparison["top1"] == pytest.approx(exact["top1"], abs=0.03)
    assert "changes top-1 by" in cli("eval", digits_run, "digits", "--fast-level=1", "--compare")


def test_invalid_acceleration_requests_raise_user_errors(digits_run, cli_error, tmp_path):
    assert "needs --fast" in cli_error("eval", digits_run, "digits", "--compare")
    assert "from 0 (exact) to 1" in cli_error("eval", digits_run, "digits", "--fast-level=2")
    accelerated = vit_jax.accelerate(vit_jax.load(digits_run))
    with pytest.raises(vit_jax.UserError, match="cannot be saved"):
        vit_jax.convert(accelerated, tmp_path / "copy")
    with pytest.raises(vit_jax.UserError, match="accelerated again"):
        vit_jax.accelerate(accelerated)
