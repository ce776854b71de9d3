"""LoRA: the adapted forward pass, the train step, checkpoints and config validation."""

import json
import shutil

import jax
import numpy as np
import pytest
from builders import (
    FAMILIES,
    assert_weights_bitwise_equal,
    compute_model_logits,
    create_random_pixels,
    create_small_family_model,
    create_tiny_config,
    get_numpy_weights,
    read_metric_records,
)
from flax import nnx

import vit_jax
from vit_jax.checkpoints import native
from vit_jax.checkpoints.checkpoint import Checkpoint
from vit_jax.errors import UserError
from vit_jax.layers.dense import Dense, LoraAdapter
from vit_jax.models import lora, weights
from vit_jax.models.acceleration import precast_model_weights
from vit_jax.models.description import Description
from vit_jax.training.config import TrainConfig
from vit_jax.training.lora import get_abstract_adapters, init_adapters
from vit_jax.training.optimizers import create_optimizer
from vit_jax.training.parameter_groups import list_trainable
from vit_jax.training.schedules import get_hyperparameters
from vit_jax.training.trainer import Trainer

RUN_FIELDS = dict(
    lora_rank=2, lora_alpha=6, base_lr=0.03, weight_decay=0.1, average_decay=0.7, checkpoint_every=3
)


def create_config(base_directory, **overrides):
    return create_tiny_config(pretrained=str(base_directory), **{"model.depth": 2} | overrides)


def create_random_adapters(description, **fields):
    config, rng = TrainConfig(pretrained="base", lora_rank=2, **fields), np.random.default_rng(0)
    return {
        name: rng.normal(0, 0.1, x.shape).astype(np.float32) if lora.is_adapter_matrix(name) else x
        for name, x in init_adapters(config, description).items()
    }


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lora") / "base"
    model = create_small_family_model("ViT-Ti/4", image_size=8)
    native.write_checkpoint(Checkpoint.from_model(model), directory)
    return directory


@pytest.fixture(scope="module")
def lora_run(base_directory):
    workdir = base_directory.parent / "run"
    vit_jax.train(create_config(base_directory, **RUN_FIELDS), workdir)
    return workdir


@pytest.fixture(scope="module")
def trained(base_directory, lora_run):
    """The task and the unmerged state of `lora_run` after its last step."""
    config = TrainConfig.from_dict(create_config(base_directory, **RUN_FIELDS))
    with Trainer(config, lora_run) as trainer:
        return trainer.program.task, trainer.state


def test_an_output_slice_selects_the_columns_of_the_merged_kernel():
    rng = np.random.default_rng(0)
    x, a, b = (rng.normal(size=shape).astype("f") for shape in [(2, 3, 4), (4, 2), (2, 12)])
    layer = Dense(4, 12, rngs=nnx.Rngs(0))
    layer.lora_adapter = LoraAdapter(*jax.device_put((a, b, np.float32(0.5))))
    expected = x @ (np.asarray(layer.kernel[...]) + 0.5 * a @ b)
    np.testing.assert_allclose(layer(x, slice(4, 8)), expected[..., 4:8], atol=1e-5)


def test_step_0_equals_the_base_model(base_directory, tmp_path):
    config = TrainConfig.from_dict(create_config(base_directory, lora_rank=2))
    with Trainer(config, tmp_path) as trainer:
        model = trainer.program.task.bind_weights(trainer.state.weights)
    base = vit_jax.load(base_directory)
    pixels = create_random_pixels(base)
    compute_features = jax.jit(lambda model: model.features(pixels))
    assert model.blocks[0].token_mixer.qkv.lora_adapter.a.shape == (16, 2)
    np.testing.assert_allclose(compute_features(model), compute_features(base), atol=1e-6)


def test_only_the_adapters_and_the_head_train(base_directory, trained):
    _, state = trained
    base = get_numpy_weights(vit_jax.load(base_directory))
    for name in base.keys() - {"head.kernel", "head.bias"}:
        np.testing.assert_array_equal(state.weights[name], base[name], name)
        assert not any(key.endswith("." + name) for key in state.to_trees()["optimizer"])
    matrices = set(filter(lora.is_adapter_matrix, state.weights))
    assert len(matrices) == 2 * 4 * 2  # Blocks, Dense layers per block, and A and B.
    assert state.average.keys() == matrices | {"head.kernel", "head.bias"}
    assert all(np.any(state.weights[name]) for name in state.average)
    assert state.weights["blocks.0.token_mixer.qkv.lora_adapter.scale"] == 6 / 2


@pytest.mark.parametrize("choice", ["last", "average"])
def test_the_loaded_model_is_merged_and_equals_the_trained_one(
    base_directory, lora_run, trained, choice
):
    task, state = trained
    adapted = task.bind_weights(state.weights | (state.average if choice == "average" else {}))
    merged = vit_jax.load(lora_run, weights=choice)
    assert nnx.graphdef(merged.blocks) == nnx.graphdef(vit_jax.load(base_directory).blocks)
    pixels = create_random_pixels(merged)
    np.testing.assert_allclose(
        compute_model_logits(merged, pixels), compute_model_logits(adapted, pixels), atol=1e-5
    )


def test_eval_convert_and_pretrained_read_the_merged_weights(lora_run, tmp_path, cli):
    scores = json.loads(cli("eval", lora_run, "digits", "--json"))
    assert scores["loss"] == pytest.approx(read_metric_records(lora_run)[-1]["eval/loss"], abs=1e-5)
    merged = vit_jax.load(lora_run)
    cli("convert", lora_run, tmp_path / "converted")
    assert_weights_bitwise_equal(vit_jax.load(tmp_path / "converted"), merged)
    with Trainer(TrainConfig.from_dict(create_config(lora_run)), tmp_path / "run") as trainer:
        initial, expected = trainer.state.weights, get_numpy_weights(merged)
    assert initial.keys() == expected.keys()
    name = "blocks.1.token_mixer.qkv.kernel"
    np.testing.assert_array_equal(initial[name], expected[name])


def test_a_run_resumes_bitwise(base_directory, lora_run, tmp_path):
    workdir = shutil.copytree(lora_run, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/6")
    vit_jax.train(create_config(base_directory, **RUN_FIELDS), workdir)
    for choice in ("last", "average"):
        assert_weights_bitwise_equal(
            vit_jax.load(workdir / "checkpoints/6", weights=choice),
            vit_jax.load(lora_run, weights=choice),
        )


def test_scan_remat_and_accumulation_give_the_same_model(base_directory, lora_run, tmp_path):
    plan = dict(scan=True, remat=True, accum_steps=2)
    vit_jax.train(create_config(base_directory, **RUN_FIELDS, **plan), tmp_path)
    actual, expected = (get_numpy_weights(vit_jax.load(x)) for x in (tmp_path, lora_run))
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-4, err_msg=name)


def test_the_plan_reports_fewer_state_bytes():
    """A registered name as `pretrained` is planned without reading any weights."""
    full, adapted = (
        vit_jax.plan_training(create_tiny_config(pretrained="ViT-Ti/4", lora_rank=rank))
        for rank in (0, 1)
    )
    assert adapted["parameters"] == full["parameters"]
    assert adapted["trained_parameters"] == (64 + 32 + 48 + 48) + (16 * 10 + 10)
    assert adapted["state_bytes_per_device"] < 0.5 * full["state_bytes_per_device"]


def test_the_gradient_has_no_matmul_with_the_shape_of_a_kernel():
    model = create_small_family_model("ViT-Ti/4", mlp_width=40)
    structure, base = weights.split_model(model)
    pixels = create_random_pixels(model)

    def count_kernel_gradients(trainable):
        gradient_fn = jax.grad(lambda arrays: structure(base | arrays)(pixels).sum())
        lines = jax.jit(gradient_fn).lower(trainable).as_text().splitlines()
        suffixes = ("-> tensor<16x40xf32>", "-> tensor<40x16xf32>")
        return sum("dot_general" in line and line.endswith(suffixes) for line in lines)

    assert count_kernel_gradients(base) > 0
    assert count_kernel_gradients(create_random_adapters(model.description)) == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_uses_all_of_its_adapters(name):
    description = Description.from_name(name, image_size=16, num_classes=10, **FAMILIES[name])
    structure, shapes = weights.get_abstract_model(description)
    config = TrainConfig(pretrained="base", lora_rank=1)
    adapters = get_abstract_adapters(config, description)
    pixels = np.zeros((1, *description.spec.input_shape), np.float32)
    forward = jax.jit(lambda adapters, base: structure(base | adapters)(pixels))
    # Lowering removes the arguments that the output does not depend on.
    used_adapters = forward.lower(adapters, shapes).as_text(debug_info=True)
    assert adapters
    assert [x for x in adapters if f"adapters['{x}']" not in used_adapters] == []


@pytest.mark.parametrize("name", ["BiT-R50x1", "ResNet-18"])
def test_adapted_convolutions_equal_their_merged_kernels(name):
    model = create_small_family_model(name)
    structure, base = weights.split_model(model)
    arrays = base | create_random_adapters(model.description)
    adapted, pixels = structure(arrays), create_random_pixels(model)
    lora.merge_adapters(arrays)
    expected = compute_model_logits(structure(arrays), pixels)
    assert np.abs(expected - compute_model_logits(model, pixels)).max() > 0.01
    for candidate in (adapted, precast_model_weights(adapted)):
        np.testing.assert_allclose(compute_model_logits(candidate, pixels), expected, atol=1e-4)


def test_targets_select_layers_and_adapters_are_decayed_like_their_kernels():
    model = create_small_family_model("ViT-Ti/4")
    targets = ("blocks.1.*.qkv", "blocks.0.*.up.kernel")
    adapters = create_random_adapters(model.description, lora_targets=targets)
    assert set(map(lora.get_base_name, adapters)) == {
        "blocks.1.token_mixer.qkv.kernel",
        "blocks.0.channel_mixer.up.kernel",
    }
    config = TrainConfig(
        pretrained="base", lora_rank=2, weight_decay=1, decayed=("*.qkv.kernel",), total_steps=9
    )
    arrays = get_numpy_weights(model) | adapters
    trainable = {name: arrays[name] for name in list_trainable(config, arrays)}
    optimizer = create_optimizer(config, arrays, get_hyperparameters(config, 4))
    gradients = jax.tree.map(np.zeros_like, trainable)
    updates = jax.jit(optimizer.update)(gradients, optimizer.init(trainable), trainable)[0]
    assert {name for name, x in updates.items() if np.any(x)} == {
        "blocks.1.token_mixer.qkv.lora_adapter.a",
        "blocks.1.token_mixer.qkv.lora_adapter.b",
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(lora_rank=2, pretrained=None), "lora_rank .* pretrained=none"),
        (dict(lora_alpha=4), "lora_alpha .* lora_rank=0"),
        (dict(lora_targets="*.qkv"), "lora_targets .* lora_rank=0"),
        (dict(lora_rank=2, linear_probe=True), "lora_rank .* linear_probe"),
        (dict(lora_rank=2, frozen="patches"), "lora_rank .* frozen"),
        (dict(lora_rank=-1), "lora_rank must be at least 0"),
        (dict(lora_rank=17), "lora_rank=17 .* at most 16"),
        (dict(lora_rank=2, lora_alpha=0), "lora_alpha must be greater than 0"),
        (dict(lora_rank=2, lora_targets="head"), "lora_targets has 'head'"),
        (dict(lora_rank=2, lora_targets="norm"), "lora_targets has 'norm'"),
    ],
)
def test_invalid_settings_are_rejected_before_any_write(base_directory, tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        vit_jax.train(create_config(base_directory) | fields, tmp_path / "run")
    assert not (tmp_path / "run").exists()
