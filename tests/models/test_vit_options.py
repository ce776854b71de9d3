"""The options of later ViTs work in training, inference and export."""

import jax
import numpy as np
import onnxruntime
import pytest
from builders import (
    TINY,
    assert_weights_bitwise_equal,
    compute_model_logits,
    compute_relative_error,
    create_random_model,
    create_random_pixels,
    create_tiny_config,
    mark_slow_except,
    read_train_losses,
)
from flax import nnx

import vit_jax
from vit_jax import UserError, ops
from vit_jax.analysis.activations import capture_activations
from vit_jax.models import weights

OPTIONS = {
    "dinov3": dict(rope="dinov3", positions="none", registers=4, layer_scale=0.5, mlp="swiglu"),
    "siglip": dict(pool="map"),
    "clip": dict(input_norm=True, patch_bias=False, gelu="quick"),
    "eva02": dict(
        rope="axial",
        pool="mean",
        class_token=True,
        mlp="swiglu",
        mlp_norm=True,
        attention_norm=True,
        final_norm="pooled",
    ),
    "rms": dict(rms_norm=True, qk_norm=True, patch_norm=True, projection_bias=False),
}
KINDS = mark_slow_except(["dinov3"], list(OPTIONS))


def create_model(kind, **overrides):
    sizes = TINY | dict(image_size=16, num_classes=3)
    return create_random_model(**sizes | OPTIONS[kind] | overrides)


def compute_gradients(model):
    structure, arrays = weights.split_model(model)
    pixels = create_random_pixels(model)
    return jax.jit(jax.grad(lambda arrays: structure(arrays)(pixels).var()))(arrays)


def assert_gradients_close(actual, expected):
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_training_reduces_the_loss_and_the_run_reloads(tmp_path, kind):
    overrides = {f"model.{name}": value for name, value in OPTIONS[kind].items()}
    vit_jax.train(create_tiny_config(total_steps=40, **overrides), tmp_path)
    losses, spec = read_train_losses(tmp_path), vit_jax.load(tmp_path).spec
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    assert {name: getattr(spec, name) for name in OPTIONS[kind]} == OPTIONS[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_fused_attention_is_used_and_preserves_gradients(monkeypatch, kind):
    model, key_counts, fused_attention = create_model(kind), [], ops.fused_attention
    expected = compute_gradients(model)

    def record_call(*arguments, key_count=None):
        key_counts.append(key_count)
        return fused_attention(*arguments, key_count=key_count)

    monkeypatch.setattr(ops, "supports_fused_attention", lambda dtype, head_dim: True)
    monkeypatch.setattr(ops, "fused_attention", record_call)
    jax.clear_caches()
    assert_gradients_close(compute_gradients(model), expected)
    jax.clear_caches()
    assert key_counts


@pytest.mark.parametrize("kind", KINDS)
def test_scan_and_remat_preserve_gradients(kind):
    actual = compute_gradients(create_model(kind, depth=3, scan=True, remat=True))
    assert_gradients_close(actual, compute_gradients(create_model(kind, depth=3)))


@pytest.mark.parametrize("kind", KINDS)
def test_onnx_export_matches_the_model(tmp_path, kind):
    model = create_model(kind)
    vit_jax.convert(model, tmp_path / "model.onnx")
    pixels = create_random_pixels(model, batch_size=3)
    [actual] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": pixels})
    np.testing.assert_allclose(actual, compute_model_logits(model, pixels), atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_fast_inference_approximates_the_logits(kind):
    model = create_model(kind, depth=4, width=64, image_size=32)
    pixels = np.tile(create_random_pixels(model)[:, :4, :4], (1, 8, 8, 1))
    actual = compute_model_logits(vit_jax.accelerate(model), pixels)
    assert 0 < compute_relative_error(actual, compute_model_logits(model, pixels)) < 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_rollout_starts_from_the_tokens_that_the_model_pools(tmp_path, kind):
    model = create_model(kind, depth=1)
    images = np.uint8(127.5 * (create_random_pixels(model, 1) + 1))
    rollout = vit_jax.inspect(model, images, tmp_path / "out")["rollout"]
    maps = capture_activations(model, vit_jax.preprocess(model, images)).attention
    transition = (maps[0][0].mean(0) + np.eye(model.spec.token_count)) / 2
    expected = {
        "token": lambda: transition[0],
        "mean": lambda: transition[-16:].mean(0),
        "map": lambda: maps[1][0, :, 0].mean(0) @ transition,
    }[model.spec.pool]()
    np.testing.assert_allclose(rollout, expected[-16:].reshape(1, 4, 4), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_layers_wrapped_in_nnx_lora_match_their_merged_kernels(dtype):
    model, merged = (create_model("dinov3", dtype=dtype) for _ in range(2))
    options = dict(rngs=nnx.Rngs(0), b_initializer=jax.nn.initializers.normal(0.1))
    for block, merged_block in zip(model.blocks, merged.blocks, strict=True):
        for module_name, name in (("token_mixer", "qkv"), ("channel_mixer", "up")):
            layer = getattr(module := getattr(block, module_name), name)
            input_width, output_width = layer.kernel.shape
            wrapper = nnx.LoRA(input_width, 2, output_width, base_module=layer, **options)
            setattr(module, name, wrapper)
            kernel = getattr(getattr(merged_block, module_name), name).kernel
            kernel[...] += wrapper.lora_a[...] @ wrapper.lora_b[...]
    pixels = create_random_pixels(model)
    logits = [compute_model_logits(x, pixels) for x in (model, merged)]
    assert compute_relative_error(*logits) < (1e-5 if dtype == "float32" else 0.02)


def test_selecting_every_patch_in_any_order_permutes_the_outputs():
    model = create_model("dinov3")
    patches, prefix_count = model.patches(create_random_pixels(model, 1)), 5
    order = np.random.default_rng(0).permutation(16)
    actual = model.encode_patches(patches, patch_indices=order[None])[:, prefix_count:]
    expected = model.encode_patches(patches)[:, prefix_count:]
    np.testing.assert_allclose(actual, expected[:, order], atol=1e-5)


@pytest.mark.parametrize(("kind", "to"), [("siglip", "timm"), ("dinov3", "timm"), ("clip", "timm")])
def test_round_trip_preserves_weights(tmp_path, kind, to):
    vit_jax.convert(model := create_model(kind), tmp_path / "out", to=to)
    assert_weights_bitwise_equal(vit_jax.load(tmp_path / "out"), model)


@pytest.mark.parametrize("to", ["npz", "hf", "timm"])
def test_export_of_unrepresentable_options_names_them(tmp_path, to):
    with pytest.raises(UserError, match="rms_norm=True"):
        vit_jax.convert(create_model("rms", num_classes=0), tmp_path / "out", to=to)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ViT-Ti/4", dict(rope="axial", width=12), "divisible by 4, not 6"),
        ("ViT-Ti/4", dict(rope_offset=1), "rope_offset=1"),
        ("ViT-Ti/4", dict(pool_heads=2), "pool_heads=2"),
        ("ViT-Ti/4", dict(registers=-1), "registers"),
        ("Mixer-S/16", dict(heads=1, qk_norm=True), "qk_norm=True"),
    ],
)
def test_option_without_an_effect_is_rejected(name, options, message):
    with pytest.raises(UserError, match=message):
        create_random_model(name, **TINY | options)
