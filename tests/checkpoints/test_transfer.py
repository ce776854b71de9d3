"""`pretrained` together with `model.name`."""

import numpy as np
import pytest
from builders import (
    create_small_family_model,
    create_small_model,
    create_tiny_config,
    get_numpy_weights,
)
from flax import nnx

import vit_jax
from vit_jax import UserError
from vit_jax.models import registry
from vit_jax.models.vit import ViT
from vit_jax.training.config_files import parse_config
from vit_jax.training.initialization import create_initial_checkpoint


class GatedViT(ViT):
    def __init__(self, spec, rngs):
        super().__init__(spec, rngs)
        self.gate = nnx.Param(np.full(1, 2, np.float32))

    def __call__(self, pixels, key=None):
        return super().__call__(pixels * self.gate[...], key)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    registry.register("Gated", GatedViT, "ViT-Ti/8")
    model = create_small_model("vit", depth=1, gelu="exact")
    vit_jax.convert(model, tmp_path / "source", to="hf")
    return model


def create_config(tmp_path, name, **changes):
    fields = {"model.name": name, "pretrained": str(tmp_path / "source"), "pp.crop": 32}
    return create_tiny_config(**fields | changes)


def test_named_model_loads_matching_weights_and_lists_new_ones(tmp_path, source, capsys):
    checkpoint = create_initial_checkpoint(
        parse_config(create_config(tmp_path, "Gated")), ("a", "b")
    )
    assert (checkpoint.description.family, checkpoint.description.spec.gelu) == ("Gated", "exact")
    assert checkpoint.description.preprocessing == source.description.preprocessing
    for name, expected in get_numpy_weights(source).items():
        np.testing.assert_array_equal(checkpoint.weights[name], 0 if "head" in name else expected)
    assert checkpoint.weights["gate"] == 2
    assert "Newly initialized: gate. Unused: none." in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_named_model_is_trained_and_saved(tmp_path, source):
    vit_jax.train(create_config(tmp_path, "Gated", **{"pp.crop": 16}), tmp_path / "run")
    model = vit_jax.load(tmp_path / "run")
    assert isinstance(model, GatedViT)
    assert model.gate[0] != 2


def test_named_model_without_matching_weights_is_rejected(tmp_path, source):
    class Linear(nnx.Module):
        def __init__(self, spec, rngs):
            self.head = nnx.Linear(3, spec.num_classes, rngs=rngs)

    registry.register("Linear", Linear, "ViT-Ti/8")
    with pytest.raises(UserError, match=r"No weight .* model\.name=Linear"):
        create_initial_checkpoint(parse_config(create_config(tmp_path, "Linear")), ("a", "b"))


def test_another_variant_of_the_same_family_is_rejected(tmp_path):
    vit_jax.convert(create_small_family_model("NL-ResNet-50"), tmp_path / "source")
    model = {"name": "CC-ResNet-50", "units": (1, 1), "stem_width": 8}
    config = create_config(tmp_path, "CC-ResNet-50") | {"model": model}
    with pytest.raises(UserError, match="The config's model has"):
        create_initial_checkpoint(parse_config(config), ("a", "b"))
