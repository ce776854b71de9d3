"""Local, windowed and axial attention never materialize the full attention matrix."""

import jax
import numpy as np
import pytest
from flax import nnx

from vit_jax.layers.local_attention import LocalRelation, StandAloneAttention
from vit_jax.layers.non_local import CrissCross, NonLocal
from vit_jax.layers.relative_attention import AxialAttention
from vit_jax.layers.vector_attention import VectorAttention
from vit_jax.models import weights
from vit_jax.models.backbones import swin
from vit_jax.models.description import Description

pytestmark = pytest.mark.slow


def create_window_attention(grid, rngs, dtype):
    sizes = dict(depths=(2,), widths=(32,), heads=(2,), mlp_ratios=(1,), patch_size=1, window=4)
    layer = swin.WindowAttention(
        Description.from_name("Swin-T", image_size=grid, **sizes).spec, 0, 1, rngs
    )
    return nnx.Sequential(lambda x: x.reshape(1, -1, 32), layer)


# A layer factory, and the expected exponent of its memory as a function of the token count.
LAYER_CASES = {
    "windows": (create_window_attention, 1),
    "stand-alone": (lambda grid, **x: StandAloneAttention(32, 32, 1, heads=2, window=5, **x), 1),
    "local-relation": (lambda grid, **x: LocalRelation(32, 32, 1, window=5, **x), 1),
    "pairwise": (lambda grid, **x: VectorAttention(32, 5, is_pairwise=True, **x), 1),
    "patchwise": (lambda grid, **x: VectorAttention(32, 5, is_pairwise=False, **x), 1),
    "criss-cross": (lambda grid, **x: CrissCross(32, **x), 1.5),
    "axial": (lambda grid, **x: AxialAttention(32, 32, 1, grid=grid, heads=2, **x), 1.5),
    "non-local": (lambda grid, **x: NonLocal(32, "embedded", **x), 2),  # Positive control.
}


@pytest.mark.parametrize("name", LAYER_CASES)
def test_backward_memory_scales_with_expected_exponent_of_token_count(name):
    create_layer, exponent = LAYER_CASES[name]

    def measure_temp_bytes(resolution):
        layer = nnx.eval_shape(
            lambda: create_layer((resolution, resolution), rngs=nnx.Rngs(0), dtype="float32")
        )
        structure, shapes = weights.split_model(layer)
        gradient = jax.grad(lambda arrays, x: (structure(arrays)(x) ** 2).sum(), (0, 1))
        image = jax.ShapeDtypeStruct((1, resolution, resolution, 32), np.float32)
        return jax.jit(gradient).lower(shapes, image).compile().memory_analysis().temp_size_in_bytes

    small_bytes, large_bytes = measure_temp_bytes(64), measure_temp_bytes(128)
    assert 4 ** (exponent - 0.5) < large_bytes / small_bytes < 1.1 * 4**exponent
    assert (large_bytes < 4 * 128**4) == (exponent < 2)  # One head's full attention matrix.
