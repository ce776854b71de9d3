"""Masked patch prediction, distillation, and a task of the user's own."""

import jax
import numpy as np
import optax
import pytest
from builders import (
    TINY,
    create_random_model,
    create_tiny_config,
    get_numpy_weights,
    read_train_losses,
    write_images,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vit_jax
from vit_jax.layers.dense import Dense
from vit_jax.tasks.masked_patches import quantize_colors, sample_corruption
from vit_jax.tasks.task import Task
from vit_jax.training.config_files import parse_config
from vit_jax.training.initialization import create_task


def test_half_the_patches_are_chosen_and_80_10_10_are_masked_swapped_and_kept():
    selected, sources = map(np.array, sample_corruption(500, 196, 0.5, jax.random.key(0)))
    assert {len(set(row)) for row in selected} == {98}
    selected_sources = np.take_along_axis(sources, selected, 1)
    assert (np.mean(selected_sources < 0), np.mean(selected_sources == selected)) == pytest.approx(
        (0.8, 0.1), abs=0.01
    )
    np.put_along_axis(sources, selected, selected, 1)
    assert (sources == np.arange(196)).all()


@given(st.sampled_from([1, 4]), st.integers(0, 99))
def test_color_targets_are_three_bits_of_each_cells_mean(cells, seed):
    coarse = np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)
    patch = coarse.repeat(2, 0).repeat(2, 1)
    planes = (Image.fromarray(x.astype("f")).reduce(16 // cells) for x in patch.transpose(2, 0, 1))
    red, green, blue = (np.rint(plane).astype(int).ravel() >> 5 for plane in planes)
    assert quantize_colors(patch.astype("f"), cells).tolist() == list(red + 8 * green + 64 * blue)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["colour", "colours-4x4", "pixels"])
def test_each_target_is_learned_from_an_unlabeled_directory(tmp_path, target):
    images = write_images(tmp_path / "images", {"a": 20, "b": 20}, size=(16, 16))
    for file in list(images.glob("*/*")):
        file.rename(images / f"{file.parent.name}{file.name}")
    for directory in "ab":
        (images / directory).rmdir()
    fields = {"task": "masked-patches", "masking.target": target, "pp.crop": 16, "base_lr": 3e-2}
    record = vit_jax.train(
        create_tiny_config(dataset=images, total_steps=60, **fields), tmp_path / "run"
    )
    first = read_train_losses(tmp_path / "run")[0]
    assert target == "pixels" or first == pytest.approx(np.log(512), rel=1e-4)
    assert record["eval/loss"] < first / 2
    assert record["val/count"] == record["eval/count"] == 4


@pytest.mark.slow
def test_a_masked_run_resumes_logs_few_shot_accuracy_and_fine_tunes(tmp_path):
    fields = {"task": "masked-patches", "fewshot.shots": 5, "checkpoint_every": 3}
    record = vit_jax.train(create_tiny_config(**fields), run := tmp_path / "masked")
    encoder = vit_jax.load(run)
    assert not any("head" in name for name in get_numpy_weights(encoder))
    [score] = vit_jax.fewshot(encoder, "digits", shots=[5])
    assert score["top1"] == pytest.approx(record["fewshot/5shot"], abs=0.005)

    (run / "checkpoints/6").rename(tmp_path / "aside")
    again = vit_jax.train(create_tiny_config(batch_eval=7, **fields), run)
    assert again["train/loss"] == record["train/loss"]
    assert again["eval/loss"] == pytest.approx(record["eval/loss"], rel=1e-5)
    assert vit_jax.train(create_tiny_config(pretrained=run), tmp_path / "tuned")[
        "eval/loss"
    ] < np.log(10)


@pytest.mark.slow
def test_a_teacher_of_another_size_and_class_order_is_matched_by_name(tmp_path):
    teacher = create_random_model(
        "BiT-R50x1", units=(1,), stem_width=32, image_size=16, num_classes=4
    )
    teacher.head.kernel[...], teacher.head.bias[...] = (
        1e-3 * teacher.head.kernel[...],
        np.float32([2, 9, 0, 1]),
    )
    teacher.description = teacher.description.__class__(
        **vars(teacher.description) | {"class_names": ("dog", "fox", "cat", "ant")}
    )
    vit_jax.convert(teacher, tmp_path / "teacher")
    data = write_images(tmp_path / "data", dict.fromkeys(["ant", "cat", "dog"], 10))
    fields = {"distill.teacher": tmp_path / "teacher", "distill.weight": 1, "base_lr": 3e-2}
    vit_jax.train(create_tiny_config(dataset=data, **fields), tmp_path / "run")
    predictions = vit_jax.predict(vit_jax.load(tmp_path / "run"), list(data.glob("*/0.png")))
    assert [prediction[0]["label"] for prediction in predictions] == ["dog"] * 3


def test_the_distillation_head_learns_from_the_teacher_alone(digits_run):
    student = create_random_model("DeiT-Ti/4-distilled", image_size=8, num_classes=10, **TINY)
    batch = {"image": np.full((2, 8, 8, 3), 9, np.uint8), "label": np.int32([1, 2])}
    for weight, untouched in ((0, "distillation_head"), (1, "head")):
        config = parse_config({"distill": {"teacher": digits_run, "weight": weight}})
        task = create_task(config, student.description)
        gradient = jax.grad(task.loss, has_aux=True)
        gradients = get_numpy_weights(
            gradient(student, batch, jax.random.key(0), **task.constants())[0]
        )
        zeros = {name for name, x in gradients.items() if not x.any()}
        assert zeros == {f"{untouched}.kernel", f"{untouched}.bias"}


def test_a_users_own_task_trains_its_own_head(tmp_path):
    class FlipPrediction(Task):
        needs_labels = False

        def head(self, rngs):
            return Dense(self.description.spec.width, 2, rngs=rngs)

        def loss(self, model, batch, key):
            assert "label" not in batch
            pixels = self.pixels(batch, key)
            both = jax.numpy.stack([pixels, pixels[:, ::-1]], 1).reshape(-1, *pixels.shape[1:])
            logits, is_flipped = (
                model.task_head(model.features(both, key)),
                np.arange(len(both)) % 2,
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, is_flipped).mean(), {}

    vit_jax.register_task("upside-down", FlipPrediction)
    record = vit_jax.train(
        create_tiny_config(task="upside-down", total_steps=150, base_lr=1e-2), tmp_path
    )
    assert record["train/loss"] < 0.5
