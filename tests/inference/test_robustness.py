import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import (
    TINY,
    create_random_model,
    create_small_family_model,
    create_small_model,
    create_tiny_config,
    write_images,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import vit_jax
from vit_jax import UserError
from vit_jax.analysis import attacks, perturbations, shape_bias
from vit_jax.analysis.robustness import NoiseSummary, estimate_proportion
from vit_jax.data.labels import load_imagenet_ids


@pytest.fixture(scope="module")
def attack_setup():
    model = create_small_model("vit", image_size=8, depth=1)
    labels = np.eye(3, dtype=bool)[[0, 1, 2, 0]]

    @jax.jit
    def run_attacks(images, epsilon):
        pixels = model.description.preprocessing.normalize(images)
        fgsm_outputs = attacks.run_fgsm(model, pixels, labels, epsilon[None])
        return fgsm_outputs, attacks.run_pgd(model, pixels, labels, epsilon, 3)

    return model, labels, run_attacks


@given(st.integers(0, 999), st.floats(2**-10, 255, width=32))
def test_noise_stays_within_epsilon_and_the_pixel_range(attack_setup, seed, epsilon):
    images = np.random.default_rng(seed).choice([0, 1, 100, 254, 255], (4, 8, 8, 3)).astype("u1")
    for outputs in attack_setup[2](images, np.float32(epsilon)):
        np.testing.assert_array_equal(outputs["image"], images)
        attacked = images + np.float64(outputs["noise"])
        assert 0 < np.abs(attacked - images).max() <= epsilon
        assert 0 <= attacked.min() <= attacked.max() <= 255


def test_fgsm_follows_the_cross_entropy_gradient_and_pgd_reaches_a_higher_loss(attack_setup):
    model, labels, run_attacks = attack_setup
    images = np.random.default_rng(0).integers(40, 215, (4, 8, 8, 3), dtype="u1")

    def compute_loss(x):
        logits = model(model.description.preprocessing.normalize(x))
        return optax.softmax_cross_entropy(logits, jnp.float32(labels)).sum()

    loss_and_gradient = jax.jit(jax.value_and_grad(compute_loss))
    (clean_loss, gradient), (fgsm_outputs, pgd_outputs) = (
        loss_and_gradient(np.float32(images)),
        run_attacks(images, np.float32(32)),
    )
    np.testing.assert_array_equal(fgsm_outputs["noise"], 32 * np.sign(gradient))
    assert (
        clean_loss
        < loss_and_gradient(images + fgsm_outputs["noise"])[0]
        < loss_and_gradient(images + pgd_outputs["noise"])[0]
    )


def test_shuffling_permutes_tiles_and_occlusion_masks_the_given_fraction():
    image, key = jnp.arange(1.0, 9 * 14 + 1).reshape(9, 14, 1), jax.random.key(0)

    def get_tiles(x):
        return [x[r : r + 2, c : c + 3].tobytes() for r in range(0, 8, 2) for c in range(0, 12, 3)]

    shuffled = np.asarray(perturbations.shuffle_tiles(image, 4, key))
    assert (
        sorted(get_tiles(shuffled)) == sorted(get_tiles(np.asarray(image))) != get_tiles(shuffled)
    )
    assert sorted(shuffled.ravel()) == sorted(np.ravel(image))
    assert np.mean(perturbations.occlude_tiles(jnp.ones((28, 42, 3)), 0.75, key) == 0) == 0.75


def test_wilson_interval_and_power_spectrum_match_reference_values():
    # Newcombe (1998), Table II.
    assert [round(estimate_proportion(81, 263)[end], 4) for end in ("low", "high")] == [
        0.2553,
        0.3662,
    ]
    stripes = np.broadcast_to(np.cos(np.arange(16) * np.pi / 2)[:, None], (1, 16, 16, 3))
    (summary := NoiseSummary()).add_batch(stripes, stripes)
    assert np.argwhere(summary.to_arrays("x")["x_spectrum"] > 1).tolist() == [[8, 4], [8, 12]]


def test_categories_match_the_published_imagenet_indices(real_data):
    file = real_data("cue-conflict-160") / "class16_to_imagenet_indices.json"
    expected = json.loads(file.read_text())
    assert {
        name: shape_bias.get_imagenet_indices(name) for name in shape_bias.CATEGORY_NAMES
    } == expected
    category_matrix = shape_bias.create_category_matrix(load_imagenet_ids())
    assert np.flatnonzero(category_matrix[:, 1]).tolist() == expected["bear"]


def test_shape_bias_counts_predictions_that_match_a_cue(tmp_path):
    model = create_random_model(image_size=8, num_classes=16, **TINY)
    model.description = dataclasses.replace(
        model.description, class_names=(*shape_bias.CATEGORY_NAMES,)[::-1]
    )
    model.head.bias[...] = 99 * np.float32(np.array(model.description.labels) == "cat")
    (tmp_path / "cues").mkdir()
    for name in "cat1-dog2 Cat2-Oven1 cat3-car1 dog1-cat1 dog2-boat1 cat4-cat1".split():
        Image.new("RGB", (8, 8)).save(tmp_path / f"cues/{name}.png")
    results = vit_jax.robustness(model, tmp_path / "cues", tmp_path / "out")
    assert results["cues"] == {"shape": 3, "texture": 1, "neither": 1}
    assert results["shape_bias"]["share"] == 0.75
    assert (tmp_path / "out/shape-bias.png").exists()


@pytest.mark.parametrize(("multi_label", "expected_cue"), [(False, "shape"), (True, "texture")])
def test_shape_bias_uses_the_output_activation(multi_label, expected_cue, tmp_path):
    model = create_random_model(image_size=8, num_classes=1000, **TINY)
    model.description = dataclasses.replace(
        model.description, class_names=tuple(load_imagenet_ids()), multi_label=multi_label
    )
    # One of the six cat classes dominates a softmax, but its sigmoid is bounded by 1.
    logits = np.full(1000, -99, np.float32)
    logits[shape_bias.get_imagenet_indices("cat")[0]] = 99
    logits[shape_bias.get_imagenet_indices("oven")] = 50
    model.head.bias[...] = logits
    (tmp_path / "cues").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "cues/cat1-oven1.png")
    assert vit_jax.robustness(model, tmp_path / "cues", tmp_path / "out")["cues"][expected_cue] == 1


def test_regression_model_is_refused(tmp_path):
    model = create_small_model("vit")
    model.description = dataclasses.replace(model.description, regression=True)
    with pytest.raises(UserError, match="this is a regression model"):
        vit_jax.robustness(model, "digits", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_command_matches_eval_at_any_batch_size(digits_run, tmp_path, cli):
    def run_command(out, *flags):
        flags = "--split=test[:50]", "--sizes=64,4", "--pgd-count=50", "--json", *flags
        return json.loads(cli("robustness", digits_run, "digits", "--out", tmp_path / out, *flags))

    results = run_command("a")
    scores = vit_jax.evaluate(vit_jax.load(digits_run), "digits", split="test[:50]")
    assert results["clean"]["share"] == pytest.approx(scores["top1"])
    fgsm, pgd = ([point["hits"] for point in results[x]] for x in ("fgsm", "pgd"))
    assert fgsm[0] == pgd[0] >= fgsm[1] >= pgd[1] > fgsm[2] >= pgd[2]
    assert "--cue-conflict" in results["notes"][0]
    assert run_command("b", "--batch=7") == results
    names = {"attacks", "noise", "spectrum", "shuffling-and-occlusion"}
    assert {file.stem for file in (tmp_path / "a").glob("*.png")} == names


@pytest.mark.slow
def test_report_is_written_at_zero_accuracy(tmp_path):
    model = create_small_family_model("ResNet-18")
    model.head.bias[...] = 99 * np.eye(10, dtype="f")[9]
    data = write_images(tmp_path / "data", {"0": 2, "1": 2})
    results = vit_jax.robustness(model, data, tmp_path / "out")
    assert {point["hits"] for point in results["pgd"] + results["fgsm"]} == {0}
    assert "no attack was run" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("headless", {}, "no head"),
        ("vit", {"sizes": [1, 300]}, "at most 255"),
        ("vit", {"pgd_steps": 0}, "pgd_steps"),
        ("vit", {"cue_conflict": "plain"}, "0.png is not named by its shape and texture"),
        ("vit", {"cue_conflict": "cues"}, "needs a model with ImageNet's classes"),
    ],
)
def test_invalid_arguments_are_refused_without_creating_output(
    kind, options, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(write_images(tmp_path, {"plain": 1, "cues": 0}))
    Image.new("RGB", (8, 8)).save("cues/cat1-dog1.png")
    with pytest.raises(UserError, match=message):
        vit_jax.robustness(create_small_model(kind), "digits", "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_vit_distills_from_a_timm_resnet(tmp_path, real_data):
    classes = sorted(real_data("imagenet-val-400").glob("n*"))[:3]
    for split in ("train", "test"):
        (tmp_path / "data" / split).mkdir(parents=True)
        for directory in classes:
            (tmp_path / "data" / split / directory.name).symlink_to(directory)
    fields = {"dataset": tmp_path / "data", "distill.teacher": "timm/resnet18.a1_in1k"}
    fields |= {"distill.weight": 1.0, "pp.crop": 224, "model.patch_size": 32, "base_lr": 1e-2}
    record = vit_jax.train(create_tiny_config(batch=3, total_steps=40, **fields), tmp_path / "run")
    assert record["eval/top1"] == 1  # Trained on the teacher's outputs alone, without labels.
