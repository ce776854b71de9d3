"""Under muP, training moves the activations by the same amount at every width."""

import pytest
from builders import create_tiny_config

import vit_jax
from vit_jax import UserError
from vit_jax.sweeps import actions
from vit_jax.training import mup
from vit_jax.training.config import TrainConfig
from vit_jax.training.initialization import create_task, describe_model


def create_config(width, **fields):
    sizes = {"model.width": width, "model.mlp_width": 2 * width, "model.heads": width // 16}
    schedule = {"total_steps": 4, "warmup_steps": 0, "decay_type": "constant", "pp.test": None}
    return TrainConfig.from_dict(create_tiny_config(**sizes | schedule | fields))


@pytest.mark.parametrize("optimizer", ["adamw", pytest.param("muon", marks=pytest.mark.slow)])
def test_coordinate_check(tmp_path, optimizer):
    def measure_changes(width, base_width):
        # These parameters change equally under both parametrizations, and would mask the kernels.
        frozen = "patches,positions,class_token,*.bias,*.scale"
        config = create_config(width, optimizer=optimizer, mup_base_width=base_width, frozen=frozen)
        return actions.check_coordinates(config, tmp_path / f"{width}-{base_width}")

    narrow, wide, standard = (measure_changes(*x) for x in ((32, 32), (512, 32), (512, None)))
    for name in ("change/last_block", "change/logits"):
        assert 0.5 < wide[name] / narrow[name] < 2
        assert standard[name] / narrow[name] > 3


@pytest.mark.parametrize(("optimizer", "hidden_factor"), [("adamw", 1 / 4), ("muon", 1 / 2)])
def test_only_kernels_whose_fan_in_grows_are_scaled(optimizer, hidden_factor):
    config = create_config(64, optimizer=optimizer, mup_base_width=16)
    task = create_task(config, describe_model(config, tuple("abc"), multi_label=False))
    layers = ("token_mixer.qkv", "token_mixer.out", "channel_mixer.up", "channel_mixer.down")
    assert mup.compute_update_factors(config, task) == {
        "patches.projection.kernel": 1,
        "head.kernel": 1 / 4,
        **{f"blocks.0.{name}.kernel": hidden_factor for name in layers},
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizer": "sgd"}, "optimizer=sgd"),
        ({"model.initial_deviation": 0.02}, "initial_deviation"),
        ({"model.heads": 2}, "multiple of the head width, which is 32"),
    ],
)
def test_settings_that_break_mup_are_rejected(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        vit_jax.train(create_config(64, mup_base_width=16, **fields), tmp_path / "run")
    assert not (tmp_path / "run").exists()
