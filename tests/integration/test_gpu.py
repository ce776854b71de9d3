"""GPU implementations against the reference ones. Run with `make test-gpu`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import (
    FAMILIES,
    compute_model_logits,
    compute_relative_error,
    create_gradient_fn,
    create_random_model,
    create_random_pixels,
    create_small_family_model,
    create_small_model,
    create_tiny_config,
    read_train_losses,
)
from flax import nnx

import vit_jax
from vit_jax.layers.attention import SelfAttention
from vit_jax.models import weights
from vit_jax.runtime import hardware

pytestmark = pytest.mark.gpu


def test_the_gpu_supports_cudnn_attention_and_bfloat16():
    assert hardware.has_ampere_gpu()
    assert hardware.get_fastest_dtype() == "bfloat16"


@pytest.mark.parametrize(("tokens", "dim"), [(5, 16), (196, 64), (197, 64), (257, 80), (577, 104)])
def test_fused_attention_matches_reference_outputs_and_gradients(tokens, dim):
    x, cotangent = np.random.default_rng(0).normal(size=(2, 2, tokens, 3 * dim)).astype("f")

    def run(dtype):
        structure, arrays = weights.split_model(
            SelfAttention(3 * dim, 3, rngs=nnx.Rngs(0), dtype=dtype)
        )

        def attend(arrays, x):
            return structure(arrays)(x).astype(jnp.float32)

        def compute_outputs_and_gradients(arrays, x):
            output, vjp_fn = jax.vjp(attend, arrays, x)
            return attend(arrays, x), output, vjp_fn(cotangent)

        compiled = jax.jit(
            compute_outputs_and_gradients, compiler_options=hardware.get_compiler_options()
        )
        assert ("cudnn" in compiled.lower(arrays, x).as_text()) == (dtype == "bfloat16")
        return jax.tree.leaves(compiled(arrays, x))

    for actual, expected in zip(run("bfloat16"), run("float32"), strict=True):
        assert compute_relative_error(actual, expected) < 1e-2  # bfloat16 rounds at 4e-3.


@pytest.mark.parametrize(
    ("options", "key"), [({}, 0), ({"gelu": "exact"}, None), ({"scan": True, "remat": True}, 0)]
)
def test_gpu_logits_and_gradients_match_the_cpu(options, key):
    pixels = np.random.default_rng(0).uniform(-1, 1, (4, 224, 224, 3)).astype("f")

    def run(dtype, device):
        structure, arrays = weights.split_model(
            create_random_model("ViT-Ti/16", depth=3, dtype=dtype, **options)
        )

        def loss(arrays):
            logits = structure(arrays)(pixels, None if key is None else jax.random.key(key))
            return -jax.nn.log_softmax(logits)[:, 0].mean(), logits

        flags = hardware.get_compiler_options() if device.platform == "gpu" else {}
        function = jax.jit(jax.grad(loss, has_aux=True), compiler_options=flags)
        arrays = jax.device_put(arrays, device)
        return *function(arrays), function.lower(arrays).as_text()

    cpu_gradients, cpu_logits, _ = run("float32", jax.devices("cpu")[0])
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 3e-2)):
        gradients, logits, program = run(dtype, jax.devices()[0])
        assert ("cudnn" in program) == (dtype == "bfloat16")
        assert compute_relative_error(logits, cpu_logits) < tolerance
        for name, expected in cpu_gradients.items():
            assert compute_relative_error(gradients[name], expected) < tolerance, name


@pytest.mark.parametrize("kind", ["hybrid", "bit"])
def test_gpu_convolutions_match_the_cpu(kind):
    pixels = create_random_pixels(create_small_model(kind), batch_size=8)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = compute_model_logits(create_small_model(kind), pixels)
    assert (
        compute_relative_error(compute_model_logits(create_small_model(kind), pixels), expected)
        < 1e-4
    )
    assert (
        compute_relative_error(
            compute_model_logits(create_small_model(kind, dtype="bfloat16"), pixels), expected
        )
        < 3e-2
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_matches_the_cpus_logits_and_gradients(name):
    model = create_small_family_model(name)
    arrays, pixels = weights.split_model(model)[1], create_random_pixels(model, batch_size=128)

    def run(description, device):
        structure, _ = weights.get_abstract_model(description)
        options = hardware.get_compiler_options() if device.platform == "gpu" else {}
        gradient_fn = create_gradient_fn(structure, options)
        gradients, logits = gradient_fn(jax.device_put(arrays, device), pixels)
        return np.concatenate([np.ravel(x) for x in jax.device_get(gradients).values()]), logits

    expected = run(model.description, jax.devices("cpu")[0])
    actual = run(model.description.with_spec(dtype="bfloat16"), jax.devices()[0])
    assert compute_relative_error(actual[1], expected[1]) < 3e-2
    assert compute_relative_error(actual[0], expected[0]) < 3e-2


def create_wide_config(**changes):
    sizes = {"model.depth": 2, "model.width": 128, "model.mlp_width": 256, "pp.crop": 32}
    fields = {"dtype": "auto", "batch": 64, "base_lr": 1e-3, "progress_every": 10}
    return create_tiny_config(**sizes | fields | changes)


def test_masked_patch_prediction_learns(tmp_path):
    vit_jax.train(create_wide_config(task="masked-patches", total_steps=100), tmp_path)
    losses = read_train_losses(tmp_path)
    assert losses[-1] < 0.7 * losses[0]


def test_distillation_with_mixup_learns(tmp_path):
    vit_jax.train(create_wide_config(total_steps=300), tmp_path / "teacher")
    fields = {"distill.teacher": str(tmp_path / "teacher"), "pp.mixup": 0.2, "total_steps": 300}
    assert vit_jax.train(create_wide_config(**fields), tmp_path / "student")["eval/top1"] > 0.5


def test_bfloat16_training_learns_and_reloads(tmp_path):
    overrides = {"total_steps": 600, "batch": 64, "accum_steps": 2, "model.dropout": 0.05}
    config = create_tiny_config(dtype="auto", **overrides, **{"model.width": 64})
    record = vit_jax.train(config, tmp_path)
    assert record["eval/top1"] > 0.9
    again = vit_jax.evaluate(vit_jax.load(tmp_path), "digits")
    assert again["top1"] == pytest.approx(record["eval/top1"], abs=0.01)


def test_a_large_batch_is_planned_within_the_memory_limit(tmp_path):
    model = dict(name="ViT-S/16", depth=3)
    config = dict(dataset="digits", model=model, batch=1024, total_steps=4, device_memory_gb=3)
    config |= dict(scales=(0.5, 1), optimizer="muon", patch_dropout=(0.5, 0))
    assert vit_jax.plan_training(config)["accum_steps"] > 1
    record = vit_jax.train(config, tmp_path)
    assert record["train/loss"] < np.log(10)
    assert ("train/utilisation" in record) == bool(hardware.get_peak_flops("bfloat16"))


def test_fast_inference_on_the_gpu_approximates_exact_inference():
    model = create_random_model("ViT-Ti/16", depth=4)
    pixels = create_random_pixels(model, batch_size=8)
    fast = vit_jax.accelerate(model, 1e-3)  # Eight bits, and too low a level to merge.
    assert (
        compute_relative_error(
            compute_model_logits(fast, pixels), compute_model_logits(model, pixels)
        )
        < 0.15
    )
    assert np.isfinite(compute_model_logits(vit_jax.accelerate(model, 1), pixels)).all()
