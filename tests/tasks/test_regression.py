"""Regression of numeric columns."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from builders import (
    assert_weights_bitwise_equal,
    create_tiny_config,
    read_metric_records,
    read_train_losses,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

import vit_jax
from vit_jax import UserError
from vit_jax.evaluation.regression import RegressionEvaluator


def write_table(directory, scale=1.0, offset=0.0):
    """`price` is an affine function of the red channel, and `depth` of the blue one."""
    directory.mkdir()
    rng, lines = np.random.default_rng(0), ["file,Price,depth,note"]
    for index, color in enumerate(rng.integers(20, 200, (120, 3)).tolist()):
        pixels = color + rng.integers(40, size=(8, 8, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
        lines.append(f"{index}.png,{offset + scale * color[0]},{color[2] / 1000},some text")
    (table := directory / "table.csv").write_text("\n".join(lines))
    return table


def create_config(table, **changes):
    fields = {"task": "regression", "dataset": str(table), "regression.targets": "price,depth"}
    return create_tiny_config(**fields | changes)


LONG_RUN = dict(total_steps=300, checkpoint_every=200, progress_every=50, base_lr=1e-2, report=True)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("regression")
    table = write_table(directory / "data", scale=1000, offset=5e5)
    vit_jax.train(create_config(table, **LONG_RUN), directory / "run")
    return table, directory / "run"


@given(st.integers(2, 30), st.integers(1, 4), st.booleans())
def test_metrics_match_scikit_learn(count, target_count, is_constant):
    expected, predicted = np.random.default_rng(count).normal(5, 3, (2, count, target_count))
    expected[:, 0] = 1 if is_constant else expected[:, 0]
    evaluator = RegressionEvaluator(tuple("abcd"[:target_count]))
    scores = evaluator.summarize_outputs({"expected": expected, "predicted": predicted})
    assert scores["rmse"] == pytest.approx(metrics.root_mean_squared_error(expected, predicted))
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(expected, predicted))
    assert scores["r2"] == pytest.approx(metrics.r2_score(expected, predicted))


def test_targets_of_different_scales_are_learned_and_reported(trained):
    scores = read_metric_records(trained[1])[-1]
    assert scores["eval/count"] == 12
    assert min(scores["eval/r2/price"], scores["eval/r2/depth"]) > 0.9
    assert "price" in (trained[1] / "report.html").read_text()


def test_eval_scores_the_held_out_images(trained, cli):
    table, run = trained
    logged = {x[5:]: y for x, y in read_metric_records(run)[-1].items() if x.startswith("eval/")}
    assert json.loads(cli("eval", run, table, "--json")) == pytest.approx(logged, rel=1e-3)
    header, _, price, _ = cli("eval", run, table).splitlines()
    assert header.split() == ["data", "count", "rmse", "mae", "r2"]
    assert float(price.split()[-1]) == pytest.approx(logged["r2/price"], rel=1e-3)


def test_embed_reads_a_table_without_classes(trained):
    arrays = vit_jax.embed(vit_jax.load(trained[1]), trained[0])
    assert (arrays["features"].shape, set(arrays["labels"])) == ((120, 16), {-1})


def test_predictions_and_exports_are_in_the_targets_units(trained, tmp_path, cli, cli_error):
    table, run = trained
    image, row = table.parent / "0.png", next(csv.DictReader(table.read_text().splitlines()))
    values = json.loads(cli("predict", run, image, "--json"))["values"]
    assert values["price"] == pytest.approx(float(row["Price"]), abs=3e4)
    assert values["depth"] == pytest.approx(float(row["depth"]), abs=0.03)
    assert "top_k" in cli_error("predict", run, image, "--top-k=2")

    cli("predict", run, image, "--out", tmp_path / "out.csv")
    [written] = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert {name: float(written[name]) for name in values} == pytest.approx(values)

    vit_jax.convert(run, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    pixels = vit_jax.preprocess(vit_jax.load(run), image)
    [outputs] = session.run(None, {session.get_inputs()[0].name: pixels})
    assert outputs[0].tolist() == pytest.approx(list(values.values()), rel=1e-4)
    vit_jax.convert(run, tmp_path / "hf", to="hf")
    [prediction] = vit_jax.predict(vit_jax.load(tmp_path / "hf"), image)
    assert prediction["values"] == pytest.approx(values, rel=1e-4)


def test_a_run_does_not_resume_after_its_targets_change(tmp_path):
    table = write_table(tmp_path / "data")
    vit_jax.train(create_config(table), tmp_path / "run")
    table.write_text(table.read_text().replace(",0.", ",1."))
    with pytest.raises(UserError, match=r"targets in .* have changed"):
        vit_jax.train(create_config(table), tmp_path / "run")


def test_a_run_resumes_to_bitwise_identical_weights(trained, tmp_path):
    table, reference = trained
    run = shutil.copytree(reference, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/300")
    vit_jax.train(create_config(table, **LONG_RUN | {"report": False}), run)
    assert_weights_bitwise_equal(vit_jax.load(run), vit_jax.load(reference))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lamb"])
def test_training_is_invariant_to_the_targets_units(tmp_path, optimizer):
    for name, (scale, offset) in {"small": (1e-3, 0), "large": (1e4, 1e6)}.items():
        table = write_table(tmp_path / f"{name}-data", scale, offset)
        config = create_config(table, optimizer=optimizer, weight_decay=0.1, total_steps=20)
        vit_jax.train(config, tmp_path / name)
    losses = read_train_losses(tmp_path / "small"), read_train_losses(tmp_path / "large")
    np.testing.assert_allclose(*losses, rtol=1e-3)


@pytest.mark.slow
def test_the_shipped_config_fine_tunes_a_classifier_on_packed_data(trained, digits_run, tmp_path):
    vit_jax.pack(trained[0], tmp_path / "packed", features=["price"])
    fields = {"dataset": tmp_path / "packed", "pretrained": digits_run, "base_lr": 3e-3}
    config = vit_jax.read_config("regression", fields | {"regression.targets": "price"})
    assert vit_jax.train(config, tmp_path / "run")["eval/r2"] > 0.3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"regression.targets": None}, "regression.targets"),
        ({"regression.targets": "prise"}, "Price"),
        ({"regression.targets": "note"}, "line 2"),
        ({"regression.targets": "price,Price"}, "duplicate"),
        ({"pp.mixup": 0.2}, "pp.mixup"),
        ({"task": "classification"}, "options of task=regression"),
    ],
)
def test_invalid_settings_are_rejected_before_any_write(trained, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        vit_jax.train(create_config(trained[0], **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
