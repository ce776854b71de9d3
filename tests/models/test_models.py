"""The ViT's parameter counts, initialization, regularization and input checks."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import (
    TINY,
    compute_model_logits,
    create_random_model,
    create_random_pixels,
    get_numpy_weights,
)
from flax import nnx

import vit_jax
from vit_jax import UserError
from vit_jax.layers.dropout import dropout, stochastic_depth
from vit_jax.models import weights
from vit_jax.models.cost import estimate_cost
from vit_jax.models.description import Description

# From the tests of google-research/vision_transformer: 224 px, 1,000 classes.
PARAMETER_COUNTS = {
    "ViT-Ti/16": 5_717_416,
    "ViT-S/16": 22_050_664,
    "ViT-S/32": 22_878_952,
    "ViT-B/16": 86_567_656,
    "ViT-B/32": 88_224_232,
    "ViT-B/8": 86_576_872,
    "ViT-L/16": 304_326_632,
    "ViT-L/32": 306_535_400,
    "ViT-H/14": 632_045_800,
    "R+ViT-Ti/16": 6_337_704,
    "R26+ViT-S/32": 36_431_912,
    "R26+ViT-B/32": 101_383_976,
    "R50+ViT-B/16": 98_659_112,
    "R50+ViT-L/32": 328_994_856,
    "BiT-R50x1": 25_549_352,  # The two BiT counts are from timm.
    "BiT-R152x4": 936_533_224,
}


def count_parameters(name, **overrides):
    return sum(
        x.size
        for x in weights.get_abstract_model(Description.from_name(name, **overrides))[1].values()
    )


@pytest.mark.parametrize("name", PARAMETER_COUNTS)
def test_parameter_counts_match_the_published_ones(name):
    assert count_parameters(name) == PARAMETER_COUNTS[name]


def test_mean_pooling_has_no_class_token():
    assert count_parameters("ViT-B/16", pool="mean") == 86_566_120


@pytest.mark.parametrize(("name", "billions"), [("S/16", 4.6), ("B/32", 4.41), ("B/16", 17.56)])
def test_multiply_add_counts_include_the_full_last_block(name, billions):
    cost = estimate_cost(Description.from_name(f"ViT-{name}"))
    assert round(cost.multiply_adds / 1e9, 2) == billions
    assert cost.flops == 2 * cost.multiply_adds


def test_giant_and_gigantic_differ_by_letter_case_alone():
    assert [Description.from_name(f"ViT-{size}/14").spec.depth for size in "gG"] == [40, 48]


@pytest.mark.parametrize(("size", "channels", "patch"), [((8, 20), 1, 4), ("15x5", 10, 5)])
def test_arbitrary_image_sizes_channels_and_patch_sizes_are_supported(size, channels, patch):
    model = vit_jax.create(
        f"ViT-S/{patch}", image_size=size, channels=channels, num_classes=7, **TINY
    )
    assert compute_model_logits(model, create_random_pixels(model)).shape == (2, 7)


def test_initializers_match_the_released_code():
    width, mlp_width = 192, 768
    arrays = get_numpy_weights(
        vit_jax.create("ViT-Ti/16", depth=1, pre_logits=True, head_bias=-6.9)
    )
    for name, fan_sum in [
        ("token_mixer.qkv", 2 * width),
        ("token_mixer.out", 2 * width),
        ("channel_mixer.up", width + mlp_width),
        ("channel_mixer.down", width + mlp_width),
    ]:
        assert abs(arrays[f"blocks.0.{name}.kernel"]).max() == pytest.approx(
            (6 / fan_sum) ** 0.5, 0.01
        )
    assert arrays["blocks.0.channel_mixer.up.bias"].std() == pytest.approx(1e-6, 0.1)
    assert arrays["patches.projection.kernel"].std() == pytest.approx((16 * 16 * 3) ** -0.5, 0.02)
    assert arrays["pre_logits.kernel"].std() == pytest.approx(width**-0.5, 0.02)
    assert arrays["positions"].std() == pytest.approx(0.02, 0.02)
    assert not any(arrays[x].any() for x in ("class_token", "head.kernel", "pre_logits.bias"))
    np.testing.assert_allclose(arrays["head.bias"], -6.9)


@pytest.mark.parametrize("regularizer", ["dropout", "stochastic_depth"])
def test_a_model_is_random_only_when_given_a_key(regularizer):
    model, baseline = (
        create_random_model(image_size=8, **TINY, **{regularizer: rate}) for rate in (0.5, 0)
    )
    pixels = create_random_pixels(model, batch_size=8)
    np.testing.assert_array_equal(
        compute_model_logits(model, pixels), compute_model_logits(baseline, pixels)
    )
    compute_logits = jax.jit(lambda seed: model(pixels, jax.random.key(seed)))
    np.testing.assert_array_equal(compute_logits(0), compute_logits(0))
    assert not np.allclose(compute_logits(0), compute_logits(1))


def test_dropout_preserves_the_mean_and_stochastic_depth_drops_whole_examples():
    ones, key = jnp.ones((4000, 3, 2)), jax.random.key(0)
    assert dropout(ones, 0.25, key).mean() == pytest.approx(1, abs=0.02)
    dropped = np.asarray(stochastic_depth(ones, 0.25, key))
    assert dropped.mean() == pytest.approx(1, abs=0.03)
    assert (dropped == dropped[:, :1, :1]).all()


def test_stochastic_depth_rate_increases_linearly():
    model, rates = (
        create_random_model(image_size=8, **TINY | {"depth": 3}, stochastic_depth=0.2),
        [],
    )
    model.blocks = nnx.List([lambda x, key, first, rate: rates.append(rate) or x] * 3)
    model(create_random_pixels(model), jax.random.key(0))
    assert rates == [0, 0.1, 0.2]


def test_truncating_the_last_block_preserves_features():
    model = create_random_model(image_size=16, **TINY)
    pixels = create_random_pixels(model)
    truncated, full = jax.jit(lambda: (model.features(pixels), model.encode_pixels(pixels)[:, 0]))()
    np.testing.assert_allclose(truncated, full, atol=1e-5)


@pytest.mark.parametrize("gelu", ["tanh", "exact"])
def test_bfloat16_applies_only_to_matmuls(gelu):
    def compute_gradients(dtype):
        model = create_random_model(image_size=16, dtype=dtype, gelu=gelu, **TINY)
        structure, arrays = weights.split_model(model)
        loss = jax.grad(
            lambda x: jax.nn.log_softmax(structure(x)(create_random_pixels(model)))[:, 0].sum()
        )
        return jax.jit(loss)(arrays), jax.jit(loss).lower(arrays).as_text()

    (rounded, program), (exact, _) = compute_gradients("bfloat16"), compute_gradients("float32")
    for name, gradient in rounded.items():
        assert gradient.dtype == jnp.float32
        assert np.linalg.norm(gradient - exact[name]) < 0.05 * np.linalg.norm(exact[name]), name
    in_bfloat16 = "\n".join(line for line in program.splitlines() if "bf16" in line)
    assert "dot_general" in in_bfloat16
    assert not any(operation in in_bfloat16 for operation in ("exponential", "rsqrt", "reduce"))


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("ViT-B16", {}, "Did you mean 'ViT-B/16'"),
        ("ViT-B/16", {"image_size": 100}, "Patch size 16 does not divide image size 100.*96"),
        ("ViT-B/16", {"dept": 2}, "Did you mean 'model.depth'"),
        ("ViT-B/16", {"heads": 5}, "5 heads must divide"),
        ("ViT-B/16", {"pool": "max"}, "token, mean"),
        ("ViT-B/16", {"image_size": 160_000}, "limited to"),
        ("ViT-B/0", {}, "patch_size must be at least 1"),
    ],
)
def test_invalid_model_options_raise_user_errors(name, overrides, message):
    with pytest.raises(UserError, match=message):
        vit_jax.create(name, **overrides)


def test_task_options_are_canonical_and_round_trip_through_json():
    default = Description.from_name("ViT-Ti/16")
    description = dataclasses.replace(default, task="depth", task_options='{"b":[1], "a":2}')
    reordered = dataclasses.replace(description, task_options='{"a": 2, "b": [1]}')
    assert len({description, reordered}) == 1
    stored = json.loads(json.dumps(description.to_json()))
    assert (stored["task"], stored["task_options"]) == ("depth", {"a": 2, "b": [1]})
    assert Description.from_json(stored) == description
    del stored["task"], stored["task_options"]
    assert Description.from_json(stored) == default


def test_invalid_input_shape_or_dtype_raises():
    model = create_random_model(image_size=(8, 16), **TINY)
    with pytest.raises(UserError, match="shape"):
        model(np.zeros((1, 16, 8, 3), np.float32))
    with pytest.raises(UserError, match="normalized floats"):
        model(np.zeros((1, 8, 16, 3), np.uint8))
