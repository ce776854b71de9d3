"""Backend implementations match the reference, and only `ops` selects among them."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vit_jax
from vit_jax import ops
from vit_jax.ops import cpu, dispatch, gpu, reference
from vit_jax.runtime import hardware

IMAGE_SHAPE = (2, 6, 5, 4)
QKV_SHAPES = [(2, 6, 2, 8)] * 3

# Each case is a function of the compute dtype and the input arrays, and the input shapes.
OP_CASES = {
    "einsum": (lambda dtype, *xs: ops.einsum("ni,io->no", *xs, dtype), [(5, 8), (8, 3)]),
    "convolve_3x3": (
        lambda dtype, *xs: ops.convolve(*xs, 1, "SAME", dtype),
        [IMAGE_SHAPE, (3, 3, 4, 2)],
    ),
    "convolve_strided": (
        lambda dtype, *xs: ops.convolve(*xs, 2, "VALID", dtype),
        [IMAGE_SHAPE, (4, 4, 4, 6)],
    ),
    "max_pool": (lambda dtype, x: ops.max_pool(x.astype(dtype), 2, 2, "SAME"), [IMAGE_SHAPE]),
    "exact_gelu": (lambda dtype, x: ops.gelu(x, "exact", dtype), [(5, 8)]),
    "tanh_gelu": (lambda dtype, x: ops.gelu(x, "tanh", dtype), [(5, 8)]),
    "attention": (lambda dtype, *qkv: ops.dot_product_attention(*qkv, dtype), QKV_SHAPES),
    "biased_relative_attention": (
        lambda dtype, q, k, v, bias, embeddings: ops.dot_product_attention(
            q, k, v, dtype, bias=bias, relative_embeddings=embeddings
        ),
        [*QKV_SHAPES, (1, 2, 6, 6), (6, 6, 8)],
    ),
    "prevent_fusion": (lambda dtype, x: ops.prevent_fusion(x.astype(dtype)), [(5, 8)]),
    "rematerialize": (
        lambda dtype, *xs: ops.rematerialize(lambda x, y: jnp.sin(x) * y, dtype)(*xs),
        [(5, 8), (5, 8)],
    ),
    "group_gradients": (
        lambda dtype, *xs: jnp.multiply(*ops.group_gradients(xs)).astype(dtype),
        [(5, 8), (5, 8)],
    ),
}


def create_inputs(shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def compute_outputs_and_gradients(function, inputs):
    """Includes an undifferentiated output, since custom derivative rules compute their own."""

    def apply_vjp(*inputs):
        y, vjp_fn = jax.vjp(lambda *xs: function(*xs).astype(jnp.float32), *inputs)
        return function(*inputs), y, *vjp_fn(jnp.cos(jnp.arange(y.size)).reshape(y.shape))

    return jax.jit(apply_vjp)(*inputs)


def assert_relative_error_below(actual_arrays, expected_arrays, tolerance):
    for pair in zip(actual_arrays, expected_arrays, strict=True):
        actual, expected = (np.asarray(x, np.float32) for x in pair)
        assert actual.shape == expected.shape
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("name", OP_CASES)
def test_outputs_and_gradients_match_reference(monkeypatch, name, dtype, tolerance):
    op, shapes = OP_CASES[name]
    function, inputs = functools.partial(op, dtype), create_inputs(shapes)
    actual = compute_outputs_and_gradients(function, inputs)
    monkeypatch.setattr(dispatch, "select_implementation", lambda op: op)
    expected = compute_outputs_and_gradients(function, inputs)
    assert_relative_error_below(actual, expected, tolerance)


def test_fused_attention_masks_keys_from_key_count():
    dtype = "bfloat16" if hardware.has_ampere_gpu() else "float32"
    inputs = create_inputs(QKV_SHAPES)
    actual = compute_outputs_and_gradients(
        lambda q, k, v: ops.fused_attention(q, k, v, dtype, key_count=5), inputs
    )
    expected = compute_outputs_and_gradients(
        lambda q, k, v: ops.dot_product_attention(q, k[:, :5], v[:, :5], "float32"), inputs
    )
    assert_relative_error_below(actual, expected, 2e-2)


def test_accelerator_quantized_matmul_is_reference_in_bfloat16():
    x, kernel = create_inputs([(5, 64), (64, 16)])
    arguments = x, *ops.quantize(kernel, 0, "int8")
    actual = gpu.quantized_matmul(*arguments)
    assert actual.dtype == jnp.bfloat16
    assert_relative_error_below([actual], [reference.quantized_matmul(*arguments)], 1e-2)


@pytest.mark.parametrize(
    ("backend", "has_ampere_gpu", "op", "expected"),
    [
        ("cpu", False, reference.einsum, cpu.einsum),
        ("cpu", False, reference.quantized_matmul, reference.quantized_matmul),
        ("gpu", True, reference.einsum, reference.einsum),
        ("gpu", True, reference.quantized_matmul, gpu.quantized_matmul),
        ("gpu", True, reference.fused_attention, gpu.fused_attention),
        ("gpu", False, reference.fused_attention, reference.fused_attention),
        ("tpu", False, reference.quantized_matmul, gpu.quantized_matmul),
    ],
)
def test_implementation_depends_on_backend(monkeypatch, backend, has_ampere_gpu, op, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(hardware, "has_ampere_gpu", lambda: has_ampere_gpu)
    assert dispatch.select_implementation(op) is expected


@pytest.mark.parametrize("package", ["layers", "models"])
def test_package_does_not_query_backend(package):
    pattern = re.compile(r"default_backend|runtime\.hardware|runtime import (\([^)]*|.*)hardware")
    paths = sorted((Path(vit_jax.__file__).parent / package).rglob("*.py"))
    assert paths
    assert [path.name for path in paths if pattern.search(path.read_text())] == []
