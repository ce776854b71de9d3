"""The MAE and DINO tasks."""

import functools
import shutil

import jax
import numpy as np
import pytest
from builders import (
    TINY,
    assert_weights_bitwise_equal,
    create_tiny_config,
    get_numpy_weights,
    read_metric_records,
    read_train_losses,
)
from scipy.special import erf, log_softmax, softmax

import vit_jax
from vit_jax import UserError
from vit_jax.checkpoints import native
from vit_jax.models import weights
from vit_jax.models.description import Description
from vit_jax.tasks.dino import CENTER_KEY, Dino, DinoOptions
from vit_jax.tasks.mae import Mae
from vit_jax.tasks.task import TASK_HEAD_PREFIX
from vit_jax.training.config_files import parse_config
from vit_jax.training.initialization import create_task, describe_model

MAE = {"task": "mae", "pp.crop": 16, "mae.decoder_depth": 1}
MAE |= {"mae.decoder_width": 8, "mae.decoder_heads": 2}
DINO_SIZES = dict(output_count=12, hidden_width=8, bottleneck_width=4)
DINO_SIZES |= dict(local_crop_count=3, local_crop_size=8)
DINO = {f"dino.{name}": value for name, value in DINO_SIZES.items()}
DINO |= {"task": "dino", "pp.crop": 16, "pp.random_crop": "inception", "average_decay": 0.8}
DESCRIPTION = Description.from_name("ViT-Ti/4", image_size=16, num_classes=0, **TINY | {"depth": 1})


def train_and_resume(directory, fields, **resumed_fields):
    """Trains for 6 steps, repeats the last 3 in a copy, and asserts that both runs are equal."""
    reference, resumed = directory / "reference", directory / "resumed"
    vit_jax.train(create_tiny_config(checkpoint_every=3, **fields), reference)
    shutil.copytree(reference, resumed)
    shutil.rmtree(resumed / "checkpoints/6")
    vit_jax.train(create_tiny_config(checkpoint_every=3, **fields, **resumed_fields), resumed)
    assert len(set(read_train_losses(resumed))) == 6
    assert read_train_losses(resumed) == read_train_losses(reference)
    for choice in (None, "last"):
        assert_weights_bitwise_equal(
            *(vit_jax.load(x, weights=choice) for x in (resumed, reference))
        )
    return reference, resumed


def sample_parameters(task, seed):
    """Returns random weights for the task's model and head."""
    head = {TASK_HEAD_PREFIX + name: x for name, x in task.abstract_head[1].items()}
    shapes, rng = (
        weights.get_abstract_model(task.description)[1] | head,
        np.random.default_rng(seed),
    )
    return {name: rng.normal(0, 0.3, x.shape).astype(np.float32) for name, x in shapes.items()}


def test_mae_resumes_bitwise_and_evaluates_with_fixed_masks(tmp_path):
    fields = MAE | {"pp.random_crop": "inception", "mae.crop_area": "0.2,1", "pp.test": "test[:20]"}
    runs = train_and_resume(tmp_path, fields, batch_eval=7)
    expected, actual = (read_metric_records(run)[-1]["eval/loss"] for run in runs)
    assert actual == pytest.approx(expected, rel=1e-5)
    assert not any("head" in name for name in get_numpy_weights(vit_jax.load(runs[0])))


def test_mae_draws_a_different_mask_of_whole_patches_on_each_image():
    images, _ = Mae(DESCRIPTION).show({"image": np.full((2, 16, 16, 3), 255, np.uint8)})
    masked_fractions = (images == 128).reshape(2, 4, 4, 4, 4, 3).mean((2, 4, 5))
    assert set(masked_fractions.flat) == {0, 1}
    assert masked_fractions.sum((1, 2)).tolist() == [12, 12]
    assert (masked_fractions[0] != masked_fractions[1]).any()


def test_dino_resumes_bitwise_and_loads_the_teacher(tmp_path):
    fields = DINO | {"weights": "average", "model.stochastic_depth": 0.1, "pp.flip": True}
    run, _ = train_and_resume(tmp_path, fields)
    teacher, student = (get_numpy_weights(vit_jax.load(run, weights=x)) for x in (None, "last"))
    state = native.restore_trees(run / "checkpoints/6", {"task_state": create_dino_state(seed=0)})[
        "task_state"
    ]
    for name, array in teacher.items():
        np.testing.assert_array_equal(array, state[name])
    assert not np.allclose(teacher["positions"], student["positions"], atol=1e-4)
    assert np.abs(state[CENTER_KEY]).min() > 0
    assert "train/mean_teacher_logits" not in read_metric_records(run)[-1]


def create_dino_state(seed):
    task = Dino(DESCRIPTION, options=DinoOptions(**DINO_SIZES))
    center = np.random.default_rng(seed).normal(0, 0.1, 12).astype(np.float32)
    return sample_parameters(task, seed) | {CENTER_KEY: center}


@pytest.mark.slow
def test_dino_micro_batches_give_the_loss_and_center_of_the_full_batch(tmp_path):
    states = []
    for count in (1, 4):
        config = create_tiny_config(accum_steps=count, optimizer="sgd", **DINO)
        vit_jax.train(config, run := tmp_path / str(count))
        trees = native.restore_trees(run / "checkpoints/6", {"task_state": create_dino_state(0)})
        states.append(trees["task_state"])
    np.testing.assert_allclose(*(read_train_losses(tmp_path / x) for x in "14"), rtol=1e-3)
    np.testing.assert_allclose(*(state[CENTER_KEY] for state in states), atol=1e-4)


def compute_reference_logits(task, parameters, views):
    """Returns (views, batch, outputs), with the projection head computed in NumPy."""
    encode = jax.jit(lambda arrays, x: task.bind_weights(arrays).extract_features(x).pooled)
    pixels = task.description.preprocessing.normalize(views).swapaxes(0, 1)
    x = np.stack([encode(parameters, view) for view in pixels]).astype(np.float64)
    for layer in ("input", "hidden", "bottleneck"):
        x = x @ parameters[f"task_head.{layer}.kernel"] + parameters[f"task_head.{layer}.bias"]
        x = x if layer == "bottleneck" else x * (1 + erf(x / np.sqrt(2))) / 2
    kernel = parameters["task_head.kernel"]
    return x / np.linalg.norm(x, axis=-1, keepdims=True) @ (kernel / np.linalg.norm(kernel, axis=0))


def test_dino_loss_and_state_update_match_the_equations_of_the_paper():
    schedule = dict(initial_teacher_temperature=0.04, teacher_temperature=0.08)
    schedule |= dict(temperature_warmup_fraction=0.5, freeze_fraction=0.3)
    options = DinoOptions(**DINO_SIZES, **schedule)
    task = Dino(DESCRIPTION, options=options, total_steps=100, initial_momentum=0.9)
    student, teacher = sample_parameters(task, seed=1), create_dino_state(seed=2)
    state, center = dict(teacher), teacher.pop(CENTER_KEY)
    rng = np.random.default_rng(0)
    shapes = {"image": (5, 2, 16, 16, 3), "local_images": (5, 3, 8, 8, 3)}
    batch = {name: rng.integers(256, size=x, dtype=np.uint8) for name, x in shapes.items()}
    teacher_logits = compute_reference_logits(task, teacher, batch["image"])
    student_logits = np.concatenate(
        [compute_reference_logits(task, student, views) for views in batch.values()]
    )

    @jax.jit
    @functools.partial(jax.value_and_grad, has_aux=True)
    def compute_loss(parameters, step):
        return task.loss(task.bind_weights(parameters), batch, jax.random.key(0), state, step)

    for step, temperature in ((0, 0.04), (25, 0.06), (75, 0.08)):
        (loss, metrics), gradients = compute_loss(student, step)
        targets = softmax((teacher_logits - center) / temperature, axis=-1)
        cross_entropies = [  # Equations 1 to 3.
            -(targets[i] * log_softmax(student_logits[j] / 0.1, axis=-1)).sum(-1)
            for i in range(2)
            for j in range(5)
            if i != j
        ]
        assert float(loss) == pytest.approx(np.mean(cross_entropies), rel=1e-4)
        assert np.any(gradients["task_head.kernel"]) == (step >= 30)
        assert np.any(gradients["positions"])

        updated = task.update_state(state, student, step, metrics)
        expected_center = 0.9 * center + 0.1 * teacher_logits.mean((0, 1))  # Equation 4.
        np.testing.assert_allclose(updated[CENTER_KEY], expected_center, atol=1e-5)
        momentum = 1 - 0.1 * (1 + np.cos(np.pi * step / 100)) / 2
        for name, array in student.items():
            expected = momentum * teacher[name] + (1 - momentum) * array
            np.testing.assert_allclose(updated[name], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (MAE | {"patch_dropout": 0.5}, "patch_dropout"),
        (MAE | {"pp.mixup": 0.2}, "pp.mixup"),
        (MAE | {"label_smoothing": 0.1}, "label_smoothing"),
        (MAE | {"masking.rate": 0.3}, "masking"),
        (MAE | {"dino.output_count": 3}, "options of task=dino"),
        (MAE | {"mae.mask_ratio": 1}, "between 0 and 1"),
        (MAE | {"mae.mask_ratio": 0.99}, "masks all 16"),
        (MAE | {"mae.decoder_heads": 3}, "mae.decoder_heads"),
        (MAE | {"mae.crop_area": "0.2,1"}, "pp.random_crop=none"),
        (MAE | {"model.pre_logits": True}, "model.pre_logits"),
        (MAE | {"model.pool": "map"}, "model.pool"),
        (MAE | {"model.positions": "relative"}, "positions=relative"),
        (MAE | {"model.name": "AxialViT-Ti/4"}, "Axial"),
        (DINO | {"average_decay": None}, "average_decay"),
        (DINO | {"pp.random_crop": "mild"}, "pp.random_crop"),
        (DINO | {"pp.augment": "light1"}, "pp.augment"),
        (DINO | {"pp.erase": 0.25}, "pp.erase"),
        (DINO | {"weights": "best"}, "no evaluator"),
        (DINO | {"dino.local_crop_size": 6}, "multiple of"),
        (DINO | {"dino.local_crop_size": 32}, "at most pp.crop"),
        (DINO | {"dino.local_crop_count": 0}, "dino.local_crop_size"),
        (DINO | {"dino.global_crop_area": "0.5,0.2"}, "dino.global_crop_area"),
        (DINO | {"dino.teacher_temperature": 0}, "dino.teacher_temperature"),
        (DINO | {"dino.temperature_warmup_fraction": 0.3}, "dino.initial_teacher_temperature"),
        (DINO | {"model.positions": "relative"}, "fixed input size"),
    ],
)
def test_ignored_and_invalid_settings_are_rejected(fields, message):
    with pytest.raises(UserError, match=message):
        create_task_from_fields(fields)


def count_block_flops(token_count, width, depth):
    return 2 * depth * (12 * token_count * width**2 + 2 * token_count**2 * width)


def test_mae_flops_count_the_visible_patches_and_the_decoder():
    description = Description.from_name("ViT-B/16", num_classes=0)
    expected = count_block_flops(50, 768, 12) + count_block_flops(197, 512, 8)
    expected += 2 * 196 * 768 * (768 + 512)  # The patch embedding and the pixel prediction.
    actual = Mae.count_example_flops(description, Mae.options)
    assert actual == pytest.approx(3 * expected, rel=0.01)


def test_dino_flops_count_every_crop_and_the_teacher():
    description = Description.from_name("ViT-S/16", num_classes=0)
    head = 2 * (384 * 2048 + 2048 * 2048 + 2048 * 256 + 256 * 65536)
    global_view, local_view = (
        count_block_flops(patch_count + 1, 384, 12) + 2 * patch_count * 768 * 384 + head
        for patch_count in (196, 36)
    )
    expected = 3 * (2 * global_view + 8 * local_view) + 2 * global_view
    assert Dino.count_example_flops(description, DinoOptions()) == pytest.approx(expected, rel=0.01)


def create_task_from_fields(fields):
    config = parse_config(create_tiny_config(**fields))
    return create_task(config, describe_model(config, (), multi_label=False))
