"""Layer decay and Muon on a backbone that is nested in a user's model."""

import jax
import numpy as np
import pytest
from builders import FAMILIES

from vit_jax.models import weights
from vit_jax.models.description import Description
from vit_jax.training.config import TrainConfig
from vit_jax.training.optimizers import create_optimizer
from vit_jax.training.parameter_groups import get_layer_depths, is_hidden_matrix
from vit_jax.training.schedules import get_hyperparameters


def get_shapes(name):
    description = Description.from_name(name, image_size=16, num_classes=0, **FAMILIES[name])
    return weights.get_abstract_model(description)[1]


@pytest.mark.parametrize("name", ["ViT-Ti/4", "R26+ViT-S/32", "Swin-T", "ResNet-18", "T2T-ViT-7"])
def test_each_nested_backbone_has_the_groups_that_it_has_alone(name):
    towers = {"towers.image.": list(get_shapes(name)), "backbone.": list(get_shapes("Mixer-S/16"))}
    names = [prefix + x for prefix in towers for x in towers[prefix]]
    depths = get_layer_depths([*names, "neck.kernel", "head.kernel"])
    assert depths["neck.kernel"] == depths["head.kernel"] == 0
    for prefix, inner in towers.items():
        assert {x: depths[prefix + x] for x in inner} == get_layer_depths(inner)
        assert [is_hidden_matrix(prefix + x) for x in inner] == list(map(is_hidden_matrix, inner))
        assert any(map(is_hidden_matrix, inner))


def test_layer_decay_and_muon_update_a_nested_backbone_like_a_top_level_one():
    rng = np.random.default_rng(0)
    gradients = {x: rng.normal(size=y.shape).astype("f") for x, y in get_shapes("ViT-Ti/4").items()}

    def compute_updates(prefix, **fields):
        config = TrainConfig(total_steps=9, **fields)
        tree = {prefix + name: array for name, array in gradients.items()}
        optimizer = create_optimizer(config, tree, get_hyperparameters(config, 0))
        updates = jax.jit(optimizer.update)(tree, optimizer.init(tree), tree)[0]
        return np.concatenate([updates[prefix + name].ravel() for name in gradients])

    for fields in ({"optimizer": "muon"}, {"layer_decay": 0.5}):
        nested = compute_updates("backbone.", **fields)
        np.testing.assert_array_equal(nested, compute_updates("", **fields))
        assert not np.allclose(nested, compute_updates("backbone."), atol=1e-5)


def test_adam_beta2_sets_the_decay_of_the_second_moment():
    config = TrainConfig(
        total_steps=9, warmup_steps=0, momentum=0, adam_beta2=0.5, grad_norm_clip=None
    )
    parameters, hyperparameters = {"head.bias": np.ones(1, "f")}, get_hyperparameters(config, 0)
    optimizer = create_optimizer(config, parameters, hyperparameters)
    state = optimizer.update(parameters, optimizer.init(parameters), parameters)[1]
    updates = optimizer.update({"head.bias": np.full(1, 2, "f")}, state, parameters)[0]
    second_moment = (0.5 * 1**2 + 2**2) / (0.5 + 1)
    expected = -hyperparameters.learning_rate * 2 / second_moment**0.5
    assert expected < 0
    np.testing.assert_allclose(updates["head.bias"], expected, rtol=1e-5)
