"""Compares families that have no peer implementation with their equations in NumPy."""

import itertools

import jax
import numpy as np
import pytest
from builders import (
    compute_model_logits,
    create_random_pixels,
    create_small_family_model,
    get_numpy_weights,
)
from flax import nnx
from scipy.special import erf, softmax

from vit_jax.layers.local_attention import LocalRelation, StandAloneAttention, StandAloneStem
from vit_jax.layers.non_local import CrissCross, NonLocal
from vit_jax.layers.relative_attention import AugmentedConv, AxialAttention
from vit_jax.layers.vector_attention import VectorAttention
from vit_jax.models import weights
from vit_jax.models.backbones.t2t import get_random_projection

pytestmark = pytest.mark.slow

ROWS, COLUMNS = 4, 6
POSITIONS = list(np.ndindex(ROWS, COLUMNS))


class NumpyLayers:
    """NumPy layers that read the weights whose names start with `prefix`."""

    def __init__(self, arrays, prefix=""):
        self.arrays, self.prefix = arrays, prefix

    def __getitem__(self, name):
        return np.float64(self.arrays.get(self.prefix + name, 0))

    def get_scope(self, name):
        return NumpyLayers(self.arrays, f"{self.prefix}{name}.")

    def apply_dense(self, name, x):
        return x @ self[f"{name}.kernel"] + self[f"{name}.bias"]

    def apply_layer_norm(self, name, x, epsilon=1e-6):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return x * self[f"{name}.scale"] + self[f"{name}.bias"]

    def apply_batch_norm(self, name, x):
        x = (x - self[f"{name}.running_mean"]) / np.sqrt(self[f"{name}.running_variance"] + 1e-5)
        return x * self[f"{name}.scale"] + self[f"{name}.bias"]

    def apply_conv(self, name, x, stride=1):
        kernel = self[f"{name}.kernel"]
        windows = unfold(x, len(kernel), stride, len(kernel) // 2)
        return windows @ kernel.reshape(-1, kernel.shape[-1])

    def apply_mlp(self, name, x):
        return self.apply_dense(f"{name}.down", gelu(self.apply_dense(f"{name}.up", x)))

    def apply_attention(
        self, name, x, heads, transform_weights=lambda attention_weights: attention_weights
    ):
        q, k, v = (
            np.split(y, heads, -1) for y in np.split(self.apply_dense(f"{name}.qkv", x), 3, -1)
        )
        attention_weights = [
            softmax(a @ b.T / a.shape[1] ** 0.5, 1) for a, b in zip(q, k, strict=True)
        ]
        attention_weights = transform_weights(np.stack(attention_weights, -1))
        return self.apply_dense(
            f"{name}.out", np.hstack([attention_weights[..., i] @ v[i] for i in range(heads)])
        )

    def apply_block(self, x, heads, epsilon=1e-6, mlp_fn=None, **options):
        normed = self.apply_layer_norm("token_norm", x, epsilon)
        x = x + self.apply_attention("token_mixer", normed, heads, **options)
        return x + (mlp_fn or self.apply_mlp)(
            "channel_mixer", self.apply_layer_norm("channel_norm", x, epsilon)
        )


def gelu(x):
    return x * (1 + erf(x / 2**0.5)) / 2


def relu(x):
    return np.maximum(x, 0)


def unfold(x, size, stride, padding, fill=0):
    x = np.pad(x, ((padding, padding), (padding, padding), (0, 0)), constant_values=fill)
    starts = [range(0, length - size + 1, stride) for length in x.shape[:2]]
    return np.array([[x[r : r + size, c : c + size].ravel() for c in starts[1]] for r in starts[0]])


def flatten_grid(x):
    return x.reshape(-1, x.shape[-1])


def average_pool_2x2(x):
    return (x[::2, ::2] + x[1::2, ::2] + x[::2, 1::2] + x[1::2, 1::2]) / 4


def iterate_neighbors(row, column, window):
    """Yields each in-bounds neighbor's position, and its offset from the window's corner."""
    for row_offset, column_offset in np.ndindex(window, window):
        if (
            position := (row + row_offset - window // 2, column + column_offset - window // 2)
        ) in POSITIONS:
            yield position, (row_offset, column_offset)


def map_positions(function):
    return np.reshape([function(*position) for position in POSITIONS], (ROWS, COLUMNS, -1))


def check_layer(layer_class, arguments, options, width, compute_expected):
    def create_layer():
        return layer_class(*arguments, **options, rngs=nnx.Rngs(0), dtype="float32")

    structure, shapes = weights.split_model(nnx.eval_shape(create_layer))
    rng = np.random.default_rng(0)
    arrays = {
        name: np.float32(rng.uniform(-0.5, 0.5, x.shape) + name.endswith(("scale", "variance")))
        for name, x in shapes.items()
    }
    images = np.float32(rng.normal(size=(2, ROWS, COLUMNS, width)))
    actual = jax.jit(lambda arrays, x: structure(arrays)(x))(arrays, images)
    expected = [compute_expected(NumpyLayers(arrays), np.float64(image)) for image in images]
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def check_model(name, compute_features, **overrides):
    model = create_small_family_model(name, **{"image_size": (16, 24)} | overrides)
    pixels, layers = create_random_pixels(model), NumpyLayers(get_numpy_weights(model))
    expected = [
        layers.apply_dense("head", compute_features(layers, np.float64(image))) for image in pixels
    ]
    np.testing.assert_allclose(compute_model_logits(model, pixels), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("affinity", ["embedded", "gaussian", "dot", "concatenation"])
def test_non_local_matches_equations(affinity):
    def compute_expected(layers, image):
        x = flatten_grid(image)
        q, k = (x, x) if affinity == "gaussian" else np.split(layers.apply_dense("qk", x), 2, 1)
        if affinity == "concatenation":
            affinity_kernel = layers["judge.kernel"].T.ravel()
            attention_weights = np.array(
                [[relu(np.r_[a, b] @ affinity_kernel) for b in k] for a in q]
            ) / len(x)
        else:
            attention_weights = (
                q @ k.T / len(x) if affinity == "dot" else softmax(q @ k.T / 8**0.5, 1)
            )
        output = layers.apply_batch_norm(
            "norm", layers.apply_dense("out", attention_weights @ layers.apply_dense("values", x))
        )
        return image + output.reshape(image.shape)

    check_layer(NonLocal, (8, affinity), {}, 8, compute_expected)


def test_criss_cross_equals_two_passes_of_row_and_column_masked_attention():
    is_same_row_or_column = np.array(
        [[a[0] == b[0] or a[1] == b[1] for b in POSITIONS] for a in POSITIONS]
    )

    def compute_expected(layers, image):
        x = flatten_grid(image)
        for _ in range(2):
            q, k = np.split(layers.apply_dense("qk", x), 2, 1)
            attention_weights = softmax(np.where(is_same_row_or_column, q @ k.T, -np.inf), 1)
            x = x + layers["gain"] * attention_weights @ layers.apply_dense("values", x)
        return x.reshape(image.shape)

    check_layer(CrissCross, (16,), {}, 16, compute_expected)


def test_stand_alone_attention_matches_equations():
    def compute_expected(layers, x):
        q, k, v = (
            y.reshape(ROWS, COLUMNS, 4, 2) for y in np.split(layers.apply_dense("qkv", x), 3, -1)
        )

        def compute_output(*query_position):
            out = np.zeros((4, 2))
            for head in range(2):
                keys, values = [], []
                for key_position, (row_offset, column_offset) in iterate_neighbors(
                    *query_position, 5
                ):
                    offset = np.r_[
                        layers["row_offsets"][row_offset], layers["column_offsets"][column_offset]
                    ]
                    keys.append(k[key_position][:, head] + offset)
                    values.append(v[key_position][:, head])
                out[:, head] = (
                    softmax(np.array(keys) @ q[query_position][:, head] / 4**0.5) @ values
                )
            return out

        return average_pool_2x2(map_positions(compute_output))

    check_layer(StandAloneAttention, (6, 8, 2), dict(heads=2, window=5), 6, compute_expected)


def test_stand_alone_stem_mixes_value_matrices_by_position(monkeypatch):
    monkeypatch.setattr(StandAloneStem, "BLOCK_SIZE", 2)

    def compute_expected(layers, x):
        q, k = (
            y.reshape(ROWS, COLUMNS, 4, 2) for y in np.split(layers.apply_dense("qk", x), 2, -1)
        )
        matrices = np.split(layers["values.kernel"], 4, 1)

        def compute_value(row, column):
            position = layers["rows"][:, row % 2] + layers["columns"][:, column % 2]
            matrix = np.tensordot(softmax(position @ layers["mixtures"]), matrices, 1)
            return (x[row, column] @ matrix).reshape(4, 2)

        def compute_output(row, column):
            block = [p for p in POSITIONS if (p[0] // 2, p[1] // 2) == (row // 2, column // 2)]
            attention_weights = softmax([(q[row, column] * k[p]).sum(1) / 2**0.5 for p in block], 0)
            return sum(
                weight[:, None] * compute_value(*p)
                for weight, p in zip(attention_weights, block, strict=True)
            )

        return map_positions(compute_output)

    check_layer(StandAloneStem, (3, 8), {}, 3, compute_expected)


def test_local_relation_matches_equations():
    def compute_expected(layers, x):
        q, k = np.split(layers.apply_dense("qk", x), 2, -1)

        def compute_output(*query_position):
            neighbors = dict(iterate_neighbors(*query_position, 3))
            priors = layers.apply_dense(
                "prior_down",
                relu(layers.apply_dense("prior_up", np.array([*neighbors.values()]) - 1)),
            )
            attention_weights = softmax(
                priors - [(q[query_position] - k[key_position]) ** 2 for key_position in neighbors],
                0,
            )
            output = [
                attention_weights[:, c % 3] @ [x[key_position][c] for key_position in neighbors]
                for c in range(20)
            ]
            return layers.apply_dense("out", np.array(output))

        return map_positions(compute_output)[::2, ::2]

    check_layer(LocalRelation, (20, 7, 2), dict(window=3), 20, compute_expected)


@pytest.mark.parametrize("is_pairwise", [True, False])
def test_vector_attention_matches_equations(is_pairwise):
    def reflect_index(index, length):
        return min(abs(index), 2 * (length - 1) - abs(index))

    def compute_expected(layers, x):
        (q, k), v = np.split(layers.apply_dense("qk", x), 2, -1), layers.apply_dense("values", x)

        def apply_mlp(y):
            y = layers.apply_dense("up", relu(layers.apply_batch_norm("norm1", y)))
            return layers.apply_dense("down", relu(layers.apply_batch_norm("norm2", y)))

        def embed_position(position):
            return layers.apply_dense(
                "places", 2 * np.array(position) / (ROWS - 1, COLUMNS - 1) - 1
            )

        def compute_output(*query_position):
            offsets = itertools.product((-1, 0, 1), repeat=2)
            neighbors = [
                (
                    reflect_index(query_position[0] + a, ROWS),
                    reflect_index(query_position[1] + b, COLUMNS),
                )
                for a, b in offsets
            ]
            if is_pairwise:
                attention_weights = softmax(
                    [
                        apply_mlp(
                            np.r_[
                                q[query_position] - k[p],
                                embed_position(query_position) - embed_position(p),
                            ]
                        )
                        for p in neighbors
                    ],
                    0,
                )
            else:
                attention_weights = apply_mlp(
                    np.concatenate([q[query_position], *(k[p] for p in neighbors)])
                ).reshape(9, 2)
            return [attention_weights[:, c % 2] @ [v[p][c] for p in neighbors] for c in range(16)]

        return map_positions(compute_output)

    check_layer(VectorAttention, (64, 3), dict(is_pairwise=is_pairwise), 64, compute_expected)


def test_augmented_convolution_matches_equations():
    positions = list(np.ndindex(2, 3))

    def compute_expected(layers, x):
        pooled = flatten_grid(average_pool_2x2(x))
        q, k = (np.split(y, 2, 1) for y in np.split(layers.apply_dense("qk", pooled), 2, 1))
        heads = []
        for queries, keys, values in zip(
            q, k, np.split(layers.apply_dense("values", pooled), 2, 1), strict=True
        ):
            logits = [
                [
                    query
                    @ (key + layers["row_offsets"][r - y + 1] + layers["column_offsets"][c - z + 2])
                    for key, (y, z) in zip(keys, positions, strict=True)
                ]
                for query, (r, c) in zip(queries, positions, strict=True)
            ]
            heads.append(softmax(np.array(logits) / 20**0.5, 1) @ values)
        return np.dstack(
            [
                layers.apply_conv("conv", x, 2),
                layers.apply_dense("out", np.hstack(heads)).reshape(2, 3, 4),
            ]
        )

    check_layer(
        AugmentedConv,
        (5, 16, 2),
        dict(grid=(2, 3), heads=2, attention_fraction=0.25),
        5,
        compute_expected,
    )


def test_axial_attention_matches_equations():
    def apply_axis_attention(layers, sequence):
        qkv = layers.apply_batch_norm("norm", layers.apply_dense("qkv", sequence)).reshape(
            len(sequence), 2, 8
        )
        q, k, v = np.split(qkv, [2, 4], -1)
        outputs = []
        for i in range(len(sequence)):
            offsets = [layers["offsets"][i - j + len(sequence) - 1] for j in range(len(sequence))]
            q_embeddings, k_embeddings, v_embeddings = np.split(
                np.array(offsets)[:, None], [2, 4], -1
            )
            terms = [(q[i] * k).sum(-1), (q[i] * q_embeddings).sum(-1), (k * k_embeddings).sum(-1)]
            logits = sum(
                layers.apply_batch_norm(f"logit_norms.{n}", x) for n, x in enumerate(terms)
            )
            parts = [(softmax(logits, 0)[..., None] * x).sum(0).ravel() for x in (v, v_embeddings)]
            outputs.append(
                sum(layers.apply_batch_norm(f"output_norms.{n}", x) for n, x in enumerate(parts))
            )
        return np.array(outputs)

    def compute_expected(layers, x):
        x = np.stack(
            [apply_axis_attention(layers.get_scope("columns"), x[:, c]) for c in range(COLUMNS)], 1
        )
        return average_pool_2x2(
            np.stack([apply_axis_attention(layers.get_scope("rows"), row) for row in x])
        )

    check_layer(AxialAttention, (5, 8, 2), dict(grid=(ROWS, COLUMNS), heads=2), 5, compute_expected)


def prepend_class_token(layers, tokens):
    return np.vstack([layers["class_token"], flatten_grid(tokens)])


@pytest.mark.parametrize("tokeniser", ["performer", "transformer"])
def test_t2t_vit_matches_equations(tokeniser):
    def apply_token_layer(layers, windows):
        x = layers.apply_layer_norm("token_norm", flatten_grid(windows), 1e-5)
        q, k, v = np.split(layers.apply_dense("qkv", x), 3, 1)
        if tokeniser == "performer":
            q, k = (
                np.exp(y @ get_random_projection(8) - (y * y).sum(1)[:, None] / 2) for y in (q, k)
            )
            attention_weights = q @ k.T / (q @ k.T).sum(1, keepdims=True)
        else:
            attention_weights = softmax(q @ k.T / x.shape[1] ** 0.5, 1)
        x = v + layers.apply_dense("out", attention_weights @ v)
        x = x + layers.apply_mlp("mlp", layers.apply_layer_norm("channel_norm", x, 1e-5))
        return x.reshape(*windows.shape[:2], -1)

    def compute_features(layers, image):
        x = apply_token_layer(layers.get_scope("patches.first"), unfold(image, 3, 2, 1))
        x = apply_token_layer(layers.get_scope("patches.second"), unfold(x, 3, 2, 1))
        x = prepend_class_token(
            layers, layers.apply_dense("patches.patches.projection", unfold(x, 3, 2, 1))
        )
        for position, channel in np.ndindex(x.shape):
            wave = np.cos if channel % 2 else np.sin
            x[position, channel] += wave(position / 10_000 ** (channel // 2 * 2 / 16))
        return layers.apply_layer_norm(
            "norm", layers.get_scope("blocks.0").apply_block(x, 2, 1e-5)[0], 1e-5
        )

    check_model("T2T-ViT-7", compute_features, tokeniser=tokeniser, image_size=112, patch_size=8)


def test_ceit_matches_equations():
    def create_local_mlp(layers):
        def apply_mlp(name, x):
            scope = layers.get_scope(name)
            y = gelu(scope.apply_batch_norm("up_norm", scope.apply_dense("up", x[1:]))).reshape(
                4, 6, -1
            )
            y = (unfold(y, 3, 1, 1).reshape(24, 9, -1) * scope["conv.kernel"].reshape(9, -1)).sum(1)
            y = scope.apply_dense("down", gelu(scope.apply_batch_norm("conv.norm", y)))
            return np.vstack([x[0], scope.apply_batch_norm("down_norm", y)])

        return apply_mlp

    def compute_features(layers, image):
        x = layers.apply_batch_norm("patches.norm", layers.apply_conv("patches.stem", image, 2))
        x = unfold(x, 3, 2, 1, -np.inf).reshape(4, 6, 9, -1).max(2)
        x = (
            prepend_class_token(layers, layers.apply_dense("patches.patches.projection", x))
            + layers["positions"]
        )
        class_tokens = []
        for block in (layers.get_scope("blocks.0"), layers.get_scope("blocks.1")):
            x = block.apply_block(x, 2, mlp_fn=create_local_mlp(block))
            class_tokens.append(x[0])
        x = layers.get_scope("layer_attention").apply_block(
            class_tokens + layers["layer_places"][::-1], 2
        )
        return layers.apply_layer_norm("norm", x[-1])

    check_model("CeiT-T", compute_features)


def test_deepvit_matches_equations():
    def compute_features(layers, image):
        x = relu(
            layers.apply_batch_norm("patches.norm1", layers.apply_conv("patches.stem", image, 2))
        )
        x = relu(layers.apply_batch_norm("patches.norm2", layers.apply_conv("patches.conv", x)))
        x = prepend_class_token(
            layers, layers.apply_dense("patches.patches.projection", unfold(x, 2, 2, 0))
        )
        x, scope = (
            layers.get_scope("blocks.0").apply_block(x + layers["positions"], 2),
            layers.get_scope("blocks.1.token_mixer"),
        )
        x = layers.get_scope("blocks.1").apply_block(
            x, 2, transform_weights=lambda a: scope.apply_batch_norm("norm", a @ scope["mixing"])
        )
        return layers.apply_layer_norm("norm", x[0])

    check_model("DeepViT-S", compute_features)


def test_perceiver_matches_equations():
    def encode_fourier(position):
        bands = np.pi * position * np.array([1, 8])
        return [position, *np.sin(bands), *np.cos(bands)]

    def compute_features(layers, image):
        positions = itertools.product(np.linspace(-1, 1, 16), np.linspace(-1, 1, 24))
        inputs, x = (
            np.hstack(
                [flatten_grid(image), [encode_fourier(y) + encode_fourier(z) for y, z in positions]]
            ),
            layers["latents"],
        )
        for cross_attention in (
            layers.get_scope("reads.0"),
            layers.get_scope("reads.1"),
            layers.get_scope("reads.1"),
        ):
            scope = cross_attention.get_scope("token_mixer")
            k, v = np.split(
                scope.apply_dense("kv", scope.apply_layer_norm("norm", inputs, 1e-5)), 2, 1
            )
            q = scope.apply_dense(
                "queries", cross_attention.apply_layer_norm("token_norm", x, 1e-5)
            )
            x = x + scope.apply_dense("out", softmax(q @ k.T / 13**0.5, 1) @ v)
            x = x + cross_attention.apply_mlp(
                "channel_mixer", cross_attention.apply_layer_norm("channel_norm", x, 1e-5)
            )
            x = layers.get_scope("blocks.0").apply_block(x, 2, 1e-5)
        return x.mean(0)

    check_model("Perceiver", compute_features)
