"""The paper's model options, compared with a NumPy reference implementation."""

import jax
import numpy as np
import pytest
from builders import (
    TINY,
    compute_model_logits,
    create_random_model,
    create_random_pixels,
    get_numpy_weights,
)
from scipy.special import softmax

import vit_jax
from vit_jax import UserError
from vit_jax.layers.dropout import patch_dropout
from vit_jax.layers.positions import compute_sincos_2d_embeddings
from vit_jax.models import weights

GRID = (2, 3)
SIZES = TINY | dict(depth=3, image_size=(8, 12), num_classes=5)


def compute_reference_logits(model, image):
    """Computes one image's logits in NumPy, with attention evaluated per token."""
    spec, arrays = (
        model.spec,
        {name: x.astype(float) for name, x in get_numpy_weights(model).items()},
    )
    coordinates = [(row, column) for row in range(GRID[0]) for column in range(GRID[1])]

    def apply_dense(name, x):
        return x @ arrays[f"{name}.kernel"] + arrays[f"{name}.bias"]

    def apply_norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * arrays[f"{name}.scale"] + arrays[f"{name}.bias"]

    def get_positions(layer):
        select_layer = (lambda x: x[layer]) if spec.positions_added == "each" else (lambda x: x)
        if spec.positions == "learned":
            return select_layer(arrays["positions"])
        rows = np.zeros((6, 16))
        if spec.positions == "learned-2d":
            column_table, row_table = (
                select_layer(arrays["column_positions"]),
                select_layer(arrays["row_positions"]),
            )
            rows = np.array(
                [[*column_table[column], *row_table[row]] for row, column in coordinates]
            )
        if spec.positions == "sincos":
            rows = compute_sincos_2d_embeddings(GRID, 16)
        return np.vstack([np.zeros((spec.prefix_token_count, 16)), rows])

    def apply_block(name, x, mixer="token_mixer", is_visible=lambda i, j: True):
        q, k, v = np.split(
            apply_dense(f"{name}.{mixer}.qkv", apply_norm(f"{name}.token_norm", x)), 3, -1
        )
        offsets = arrays.get(f"{name}.{mixer}.offsets", np.zeros((2 * len(x) - 1, 8)))
        mixed = np.zeros_like(x)
        for head in (slice(0, 8), slice(8, 16)):
            for i in range(len(x)):
                visible = [j for j in range(len(x)) if is_visible(i, j)]
                scores = [q[i, head] @ (k[j, head] + offsets[i - j + len(x) - 1]) for j in visible]
                mixed[i, head] = softmax(np.array(scores) / 8**0.5) @ v[visible, head]
        x = x + apply_dense(f"{name}.{mixer}.out", mixed)
        hidden = apply_dense(f"{name}.channel_mixer.up", apply_norm(f"{name}.channel_norm", x))
        return x + apply_dense(f"{name}.channel_mixer.down", np.asarray(jax.nn.gelu(hidden)))

    patches = [image[4 * r : 4 * r + 4, 4 * c : 4 * c + 4].ravel() for r, c in coordinates]
    x = apply_dense("patches.projection", np.array(patches))
    x = np.vstack([arrays["class_token"], x]) if spec.pool == "token" else x
    for layer in range(spec.depth):
        if layer == 0 or spec.positions_added != "once":
            x = x + get_positions(layer)
        if model.description.family == "ViT":
            x = apply_block(f"blocks.{layer}", x)
            continue
        for axis, name in enumerate(("rows", "columns")):
            is_same_axis = lambda i, j, axis=axis: coordinates[i][axis] == coordinates[j][axis]  # noqa: E731
            x = apply_block(f"blocks.{layer}.{name}", x, "token_mixer.mixer", is_same_axis)
    x = apply_norm("norm", x)
    return apply_dense("head", x[0] if spec.pool == "token" else x.mean(0))


@pytest.mark.parametrize(
    ("name", "positions", "added", "pool"),
    [
        ("ViT-Ti/4", "none", "once", "token"),
        ("ViT-Ti/4", "learned", "each", "token"),
        ("ViT-Ti/4", "learned", "shared", "mean"),
        ("ViT-Ti/4", "learned-2d", "once", "token"),
        ("ViT-Ti/4", "learned-2d", "each", "mean"),
        ("ViT-Ti/4", "sincos", "shared", "token"),
        ("ViT-Ti/4", "relative", "once", "token"),
        ("ViT-Ti/4", "relative", "once", "mean"),
        ("AxialViT-Ti/4", "learned", "once", "mean"),
    ],
)
def test_options_match_the_reference_with_and_without_scan(name, positions, added, pool):
    options = SIZES | dict(positions=positions, positions_added=added, pool=pool)
    model = create_random_model(name, **options)
    expected = [compute_reference_logits(model, image) for image in create_random_pixels(model)]
    np.testing.assert_allclose(
        compute_model_logits(model, create_random_pixels(model)), expected, atol=1e-5
    )
    scanned = create_random_model(name, scan=True, remat=True, **options)
    np.testing.assert_allclose(
        compute_model_logits(scanned, create_random_pixels(model)), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViT-Ti/4", SIZES | dict(dropout=0.1, stochastic_depth=0.3)),
        pytest.param(
            "BiT-R50x1", dict(units=(3,), stem_width=32, image_size=16), marks=pytest.mark.slow
        ),
    ],
)
def test_scan_and_remat_preserve_gradients_and_parameter_names(name, options):
    def compute_gradients(**execution_options):
        structure, arrays = weights.split_model(
            model := create_random_model(name, **options, **execution_options)
        )
        loss = lambda x: structure(x)(create_random_pixels(model, 4), jax.random.key(0))[:, 0].sum()  # noqa: E731
        return jax.jit(jax.grad(loss))(arrays), model.description.to_json()

    (expected, expected_json), (actual, actual_json) = (
        compute_gradients(),
        compute_gradients(scan=True, remat=True),
    )
    assert (expected.keys(), expected_json) == (actual.keys(), actual_json)
    for name in expected:
        np.testing.assert_allclose(
            actual[name], expected[name], atol=1e-5 * (1 + abs(expected[name]).max())
        )


def test_per_layer_2d_position_embeddings_are_resized(tmp_path):
    model = create_random_model(positions="learned-2d", positions_added="each", **SIZES)
    vit_jax.convert(model, tmp_path / "model")
    before, after = (
        get_numpy_weights(model),
        get_numpy_weights(vit_jax.load(tmp_path / "model", image_size=12)),
    )
    np.testing.assert_allclose(after["row_positions"][:, 1], before["row_positions"].mean(1), 1e-5)
    np.testing.assert_array_equal(after["column_positions"], before["column_positions"])
    with pytest.raises(UserError, match="positions inside the blocks"):
        vit_jax.convert(model, tmp_path / "timm", to="timm")


def test_sincos_positions_of_a_reduced_grid_span_the_full_grid():
    full = compute_sincos_2d_embeddings((5, 9), 16).reshape(5, 9, 16)
    np.testing.assert_allclose(
        compute_sincos_2d_embeddings((3, 3), 16, (5, 9)), full[::2, ::4].reshape(9, 16)
    )


@pytest.mark.parametrize("prefix_count", [0, 1, 2])
def test_patch_dropout_keeps_prefix_tokens_and_samples_patches_per_image(prefix_count):
    tokens = np.tile(np.arange(prefix_count + 20.0)[:, None], (50, 1, 1))
    kept = np.asarray(patch_dropout(tokens, 0.75, prefix_count, jax.random.key(0)))[..., 0]
    assert (kept[:, :prefix_count] == np.arange(prefix_count)).all()
    assert {len(set(row)) for row in kept} == {prefix_count + 5}
    assert len(np.unique(kept)) == prefix_count + 20


@pytest.mark.parametrize(
    ("name", "count"), [("DeiT-S/16", 22_050_664), ("DeiT-B/16-distilled", 87_338_192)]
)
def test_deit_parameter_counts_match_timm(name, count):
    shapes = weights.get_abstract_model(vit_jax.models.description.Description.from_name(name))[1]
    assert sum(x.size for x in shapes.values()) == count


@pytest.mark.slow
def test_deit_initializes_all_kernels_with_the_same_standard_deviation():
    arrays = get_numpy_weights(vit_jax.create("DeiT-Ti/16", depth=1))
    for name in (name for name in arrays if name.endswith("kernel")):
        assert arrays[name].std() == pytest.approx(0.02, rel=0.05), name
