import jax
import numpy as np
import pytest
import scipy.ndimage
from builders import (
    compute_model_logits,
    create_random_pixels,
    create_small_model,
    get_numpy_weights,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vit_jax import UserError
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.checkpoints.resizing import adapt_checkpoint, resize_patches, resize_positions
from vit_jax.layers.interpolation import INTERPOLATION_METHODS

grids = st.tuples(st.integers(1, 24), st.integers(1, 24))


def create_random_table(row_count, width=3):
    return np.random.default_rng(0).normal(size=(row_count, width)).astype(np.float32)


def adapt_model(model, **changes):
    return adapt_checkpoint(Checkpoint.from_model(model), **changes).to_model()


@given(grids, grids, st.integers(0, 2), st.sampled_from(sorted(INTERPOLATION_METHODS)))
def test_resize_positions_matches_new_grid_and_preserves_prefix_rows(
    old_grid, new_grid, prefix_token_count, method
):
    original = create_random_table(prefix_token_count + old_grid[0] * old_grid[1])
    resized = resize_positions(original, prefix_token_count, old_grid, new_grid, method)
    assert (resized.shape, resized.dtype) == (
        (prefix_token_count + new_grid[0] * new_grid[1], 3),
        np.float32,
    )
    assert resized[:prefix_token_count].tobytes() == original[:prefix_token_count].tobytes()
    assert (
        resize_positions(original, prefix_token_count, old_grid, old_grid, method).tobytes()
        == original.tobytes()
    )


@given(grids, grids)
def test_bilinear_corners_matches_scipy_zoom(old_grid, new_grid):
    grid = create_random_table(old_grid[0] * old_grid[1]).reshape(*old_grid, 3)
    zoom = (new_grid[0] / old_grid[0], new_grid[1] / old_grid[1], 1)
    expected = scipy.ndimage.zoom(grid, zoom, order=1, mode="nearest")
    actual = resize_positions(grid.reshape(-1, 3), 0, old_grid, new_grid, "bilinear-corners")
    np.testing.assert_allclose(actual, expected.reshape(-1, 3), atol=1e-5)


@given(grids, grids)
def test_bicubic_antialias_matches_pillow(old_grid, new_grid):
    grid = create_random_table(old_grid[0] * old_grid[1], width=1)
    expected = Image.fromarray(grid.reshape(old_grid)).resize(
        new_grid[::-1], Image.Resampling.BICUBIC
    )
    actual = resize_positions(grid, 0, old_grid, new_grid, "bicubic-antialias")
    np.testing.assert_allclose(actual.reshape(new_grid), expected, atol=1e-5)


def test_grid_is_resized_when_token_count_is_unchanged():
    checkpoint = Checkpoint.from_model(create_small_model("mean", image_size=(16, 64)))
    # Each row of the 2x8 grid has a constant value.
    checkpoint.weights["positions"] = np.repeat(np.float32([0, 7]), 8 * 16).reshape(16, 16)
    tall = adapt_checkpoint(checkpoint, image_size=(64, 16)).weights["positions"]
    np.testing.assert_allclose(tall[:, 0], np.repeat(np.arange(8), 2), atol=1e-6)


@pytest.mark.parametrize("patch_size", [12, 16])
def test_upscaling_patches_and_image_preserves_logits(patch_size):
    model = create_small_model("vit")
    pixels = create_random_pixels(model)
    patches = pixels.reshape(2, 4, 8, 4, 8, 3)
    enlarged = jax.image.resize(patches, (2, 4, patch_size, 4, patch_size, 3), "bilinear")
    larger = adapt_model(model, patch_size=patch_size, image_size=4 * patch_size)
    actual = compute_model_logits(larger, enlarged.reshape(2, 4 * patch_size, 4 * patch_size, 3))
    np.testing.assert_allclose(actual, compute_model_logits(model, pixels), atol=1e-4)


def test_halving_patch_size_preserves_tokens_of_upsampled_patches():
    kernel, small = (
        create_random_table(8 * 8 * 3, width=5),
        create_random_table(4 * 4, width=3).reshape(4, 4, 3),
    )
    large = small.repeat(2, axis=0).repeat(2, axis=1)
    np.testing.assert_allclose(
        small.ravel() @ resize_patches(kernel, 8, 4), large.ravel() @ kernel, atol=1e-4
    )


@pytest.mark.parametrize("channels", [1, 2, 4, 10])
def test_grayscale_logits_are_independent_of_channel_count(channels):
    model = create_small_model("vit")
    grayscale = create_random_pixels(model)[..., :1]
    actual = compute_model_logits(
        adapt_model(model, channels=channels), grayscale.repeat(channels, axis=-1)
    )
    np.testing.assert_allclose(
        actual, compute_model_logits(model, grayscale.repeat(3, axis=-1)), atol=1e-4
    )


@pytest.mark.parametrize("kind", ["hybrid", "bit", "sincos"])
def test_adapt_changes_image_size_channels_and_head(kind):
    model = adapt_model(create_small_model(kind), image_size=(48, 64), channels=1, num_classes=7)
    np.testing.assert_array_equal(
        compute_model_logits(model, create_random_pixels(model)), np.zeros((2, 7))
    )


def test_removing_the_head_keeps_pre_logits_and_replacing_it_does_not():
    model = create_small_model("tanh-head")
    assert "pre_logits.kernel" in get_numpy_weights(adapt_model(model, num_classes=0))
    assert "pre_logits.kernel" not in get_numpy_weights(adapt_model(model, num_classes=5))


def test_changing_hybrid_patch_size_raises():
    with pytest.raises(UserError, match="patch size of a Hybrid cannot"):
        adapt_model(create_small_model("hybrid"), patch_size=2)
