import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import TINY, create_random_model
from scipy.special import log_expit, log_softmax

from vit_jax import UserError
from vit_jax.models import weights
from vit_jax.models.description import Description
from vit_jax.runtime import hardware, sharding
from vit_jax.tasks.classification import Classification, ClassificationOptions
from vit_jax.tasks.task import Task
from vit_jax.training.config import TrainConfig
from vit_jax.training.schedules import compute_learning_rate, get_hyperparameters
from vit_jax.training.state import init_state
from vit_jax.training.step import create_train_step


def create_task(model, loss=None):
    if not loss:
        return Classification(model.description)
    return type("CustomLoss", (Task,), {"loss": staticmethod(loss)})(model.description)


def run_step(loss=None, accum_steps=1, **fields):
    model = create_random_model(image_size=8, num_classes=5, **TINY)
    arrays, task = weights.split_model(model)[1], create_task(model, loss)
    before = {name: np.array(x) for name, x in arrays.items()}
    config = TrainConfig(batch=64, total_steps=10**6, **fields)
    rng = np.random.default_rng(0)
    batch = {
        "image": rng.integers(256, size=(64, 8, 8, 3), dtype=np.uint8),
        "label": rng.integers(5, size=64, dtype=np.int32),
    }
    step = create_train_step(task, task.description, config, sharding.make_mesh(), accum_steps)
    state, metrics = step(init_state(arrays, config, task), batch, get_hyperparameters(config, 0))
    return before, state.weights, metrics


def test_four_micro_batches_of_16_equal_one_batch_of_64():
    _, whole, metrics = run_step(optimizer="sgd", base_lr=0.1)
    _, parts, part_metrics = run_step(optimizer="sgd", base_lr=0.1, accum_steps=4)
    for name in whole:
        np.testing.assert_allclose(parts[name], whole[name], atol=1e-6)
    for name in metrics:
        assert part_metrics[name] == pytest.approx(float(metrics[name]), abs=1e-5)


def test_micro_batches_are_weighted_by_the_losses_normalizer():
    def loss(model, batch, key):
        # Only examples with label 0 have a term, so micro-batches have unequal numbers of terms.
        mask, logits = batch["label"] == 0, model(batch["image"] / 255)
        return jnp.sum(logits[:, 0] ** 2, where=mask) / jnp.maximum(mask.sum(), 1), {}, mask.sum()

    _, expected, expected_metrics = run_step(loss, optimizer="sgd", base_lr=0.1)
    _, actual, metrics = run_step(loss, optimizer="sgd", base_lr=0.1, accum_steps=16)
    assert metrics["loss"] == pytest.approx(float(expected_metrics["loss"]), rel=1e-5)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-6)


def test_micro_batches_have_different_random_keys():
    def loss(model, batch, key):
        draw = jax.random.uniform(key)
        return jnp.float32(0), {"draw": draw, "square": draw**2}

    metrics = run_step(loss, accum_steps=4)[2]
    assert metrics["square"] - metrics["draw"] ** 2 > 1e-3


def test_weight_decay_uses_adamw_units_and_applies_only_to_kernels():
    before, after, _ = run_step(lambda *_: (jnp.float32(0), {}), base_lr=1e-3, weight_decay=0.1)
    for name in before:
        is_decayed = name.endswith(".kernel")
        np.testing.assert_allclose(after[name], before[name] * (1 - 1e-4 * is_decayed), rtol=1e-6)


def test_clipping_bounds_the_update():
    before, after, metrics = run_step(optimizer="sgd", base_lr=1.0, grad_norm_clip=0.1)
    assert metrics["gradient_norm"] > 0.1
    change = np.concatenate([np.ravel(after[name] - before[name]) for name in before])
    assert np.linalg.norm(change) == pytest.approx(0.1, rel=1e-3)


def test_per_parameter_clipping_bounds_each_update_separately():
    fields = dict(optimizer="sgd", base_lr=1.0)
    before, unclipped, _ = run_step(**fields, grad_norm_clip=None)
    after = run_step(**fields, grad_norm_clip=0.1, clip_per_parameter=True)[1]
    norms = {name: np.linalg.norm(unclipped[name] - before[name]) for name in before}
    assert min(norms.values()) < 0.1 < max(norms.values())
    for name, norm in norms.items():
        assert np.linalg.norm(after[name] - before[name]) == pytest.approx(min(norm, 0.1), abs=1e-5)


def test_weight_decay_follows_a_cosine_to_its_final_value():
    config = TrainConfig(total_steps=90, weight_decay=0.04, final_weight_decay=0.4)
    values = [get_hyperparameters(config, step).weight_decay for step in (0, 30, 45, 90)]
    np.testing.assert_allclose(values, [0.04, 0.13, 0.22, 0.4], rtol=1e-6)


def test_linear_decay_warms_up_from_zero_and_ends_at_1e_minus_5():
    config = TrainConfig(total_steps=110, warmup_steps=10, base_lr=1e-3, decay_type="linear")
    rates = compute_learning_rate(config, np.array([0, 5, 10, 60, 110]))
    np.testing.assert_allclose(rates, [0, 5e-4, 1e-3, 5.05e-4, 1e-5], rtol=1e-4)


def test_running_out_of_memory_names_the_setting():
    with (
        pytest.raises(UserError, match="accum_steps"),
        hardware.translate_out_of_memory_errors("accum_steps"),
    ):
        jnp.ones(2**50, jnp.uint8).block_until_ready()


def test_decay_can_be_masked_by_name():
    fields = dict(base_lr=1e-3, weight_decay=0.1, decayed=("positions", "blocks.1"))
    before, after, _ = run_step(lambda *_: (jnp.float32(0), {}), **fields)
    decayed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert decayed == {name for name in before if name.startswith(("positions", "blocks.1."))}


def test_layer_decay_scales_updates_and_frozen_parameters_are_unchanged():
    before, plain, _ = run_step(optimizer="sgd", base_lr=1.0, grad_norm_clip=None)
    fields = dict(layer_decay=0.5, head_lr_factor=3, frozen=("class_token", "*.token_norm"))
    _, after, _ = run_step(optimizer="sgd", base_lr=1.0, grad_norm_clip=None, **fields)
    multipliers = {"head.bias": 3, "norm.bias": 0.5, "blocks.1.channel_norm.bias": 0.5}
    multipliers |= {"blocks.0.channel_norm.bias": 0.25, "positions": 0.125}
    for name, multiplier in multipliers.items():
        expected = multiplier * (plain[name] - before[name])
        np.testing.assert_allclose(after[name] - before[name], expected, atol=1e-6)
    for name in ("class_token", "blocks.0.token_norm.scale", "blocks.1.token_norm.bias"):
        np.testing.assert_array_equal(after[name], before[name])


def test_the_ema_matches_optax_with_bias_correction():
    arrays = weights.split_model(model := create_random_model(image_size=8, num_classes=5, **TINY))[
        1
    ]
    config, ema = TrainConfig(total_steps=9, base_lr=0.1, average_decay=0.9), optax.ema(0.9)
    task = create_task(model, lambda model, *_: (jnp.square(model.head.bias[...]).sum(), {}))
    step = create_train_step(task, task.description, config, sharding.make_mesh())
    reference, state = ema.init(arrays["head.bias"]), init_state(arrays, config, task)
    for index in range(5):
        state, _ = step(state, {}, get_hyperparameters(config, index))
        expected, reference = ema.update(state.weights["head.bias"], reference)
        np.testing.assert_allclose(state.average["head.bias"], expected, atol=1e-6)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_losses_with_label_smoothing_match_their_definitions(sigmoid):
    logits, targets = np.random.default_rng(0).normal(size=(4, 5)), np.eye(5)[:4]
    options = ClassificationOptions("sigmoid" if sigmoid else "softmax", label_smoothing=0.1)
    task = Classification(Description.from_name("ViT-Ti/16"), options=options)
    expected = 0.9 * targets + 0.1 / 5
    terms = expected * log_expit(logits) + (1 - expected) * log_expit(-logits)
    terms = terms if sigmoid else expected * log_softmax(logits, axis=1)
    assert task.compute_label_loss(logits, targets)[0] == pytest.approx(
        -terms.sum(1).mean(), rel=1e-5
    )
