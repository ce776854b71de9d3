"""Compares the CPU's convolution, pooling and backward pass with XLA's defaults."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import create_random_model, create_random_pixels, mark_slow_except

from vit_jax import ops
from vit_jax.models import weights
from vit_jax.ops import attention, cpu, reference
from vit_jax.runtime import hardware


def compute_output_and_gradients(function, *arrays):
    def apply_vjp(*arrays):
        y, vjp_fn = jax.vjp(function, *arrays)
        return y, *vjp_fn(jnp.cos(jnp.arange(y.size)).reshape(y.shape))

    return jax.jit(apply_vjp)(*arrays)


WINDOWS = [(3, 1, "SAME"), (3, 2, "SAME"), (1, 2, "SAME"), (3, 2, ((1, 1),) * 2), (7, 2, "SAME")]


@pytest.mark.parametrize("window", mark_slow_except(WINDOWS[:2], WINDOWS))
def test_convolution_and_pooling_match_xla(window):
    size, stride, padding = window
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype("f") for s in [(2, 10, 7, 6), (size, size, 6, 4)])

    def convolve_with_xla(x, kernel):
        layouts = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, layouts)

    expected_arrays = compute_output_and_gradients(convolve_with_xla, x, kernel)
    for dtype, tolerance in [("bfloat16", 1e-2), ("float32", 1e-5)]:
        convolve = functools.partial(ops.convolve, stride=stride, padding=padding, dtype=dtype)
        actual_arrays = compute_output_and_gradients(convolve, x, kernel)
        for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
            assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)
        # Inside a loop, as in gradient accumulation or PGD, XLA's gradient is 30 times slower.
        jaxpr = jax.make_jaxpr(functools.partial(compute_output_and_gradients, convolve))(x, kernel)
        assert "conv_general_dilated" not in str(jaxpr) or jax.default_backend() != "cpu"

    x = np.round(x)  # Creates ties, of which the first receives the gradient.
    actual = compute_output_and_gradients(lambda x: ops.max_pool(x, *window), x)
    expected = compute_output_and_gradients(lambda x: reference.max_pool(x, *window), x)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 3e-2)])
def test_backward_pass_matches_reference_gradients_in_less_memory(monkeypatch, dtype, tolerance):
    model = create_random_model("ViT-Ti/16", depth=8, dtype=dtype)
    (structure, arrays), pixels = (
        weights.split_model(model),
        create_random_pixels(model, batch_size=8),
    )

    def compute_gradients_and_temp_bytes():
        gradient = jax.grad(lambda x: jnp.sin(structure(x)(pixels, jax.random.key(0))).sum())
        compiled = jax.jit(gradient).lower(arrays).compile(hardware.get_compiler_options())
        return compiled(arrays), compiled.memory_analysis().temp_size_in_bytes

    actual, temp_bytes = compute_gradients_and_temp_bytes()
    monkeypatch.delitem(cpu.OVERRIDES, reference.rematerialize)
    monkeypatch.delitem(cpu.OVERRIDES, reference.group_gradients)
    monkeypatch.setattr(attention, "softmax", jax.nn.softmax)
    expected, reference_temp_bytes = compute_gradients_and_temp_bytes()
    assert temp_bytes < (0.6 if dtype == "bfloat16" else 0.9) * reference_temp_bytes
    for name, x in expected.items():
        assert np.linalg.norm(actual[name] - x) < tolerance * np.linalg.norm(x), name
