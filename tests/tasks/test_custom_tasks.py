"""A task defined outside the package trains, resumes, shards, sweeps, reloads and predicts."""

import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import custom_tasks
import numpy as np
import pytest
from builders import (
    assert_weights_bitwise_equal,
    create_tiny_config,
    get_numpy_weights,
    get_tiny_overrides,
    read_metric_records,
    read_train_losses,
    wait_for_success,
    write_config,
)

import vit_jax
from vit_jax import UserError
from vit_jax.checkpoints import native
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.task import NoOptions
from vit_jax.training.config_files import parse_config
from vit_jax.user_modules import import_file

# Each task's option, with two values, and the key of its predictions.
TASKS = {
    "box-regression": ("box_regression.power", [1.0, 2.0], "box"),
    "two-view": ("two_view.temperature", [0.1, 1.0], "features"),
    "ema-teacher": ("ema_teacher.decay", [0.5, 0.99], "features"),
}
IMPORT = "--import", custom_tasks.__file__


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return custom_tasks.write_boxes(tmp_path_factory.mktemp("boxes") / "data")


def get_fields(task, table):
    dataset = table if task == "box-regression" else table.parent
    fields = {"task": task, "dataset": str(dataset), "checkpoint_every": 3, "batch": 8}
    return fields | {"pp.random_crop": "mild", "pp.flip": True, "pp.crop": 16}


@pytest.fixture(scope="module", params=TASKS)
def trained(request, table, tmp_path_factory):
    fields = get_fields(request.param, table)
    vit_jax.train(create_tiny_config(**fields), run := tmp_path_factory.mktemp("run"))
    return fields, run


def test_a_run_resumes_to_bitwise_identical_weights(trained, tmp_path):
    fields, reference = trained
    run = shutil.copytree(reference, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/6")
    vit_jax.train(create_tiny_config(**fields), run)
    assert len(set(read_train_losses(run))) == 6
    assert read_train_losses(run) == read_train_losses(reference)
    assert_weights_bitwise_equal(vit_jax.load(run), vit_jax.load(reference))
    option, values, _ = TASKS[fields["task"]]
    with pytest.raises(UserError, match=option):
        vit_jax.train(create_tiny_config(**fields, **{option: values[0]}), run)


def test_a_reloaded_run_evaluates_and_predicts_with_its_task(trained, table, cli):
    fields, run = trained
    scores = json.loads(cli("eval", run, fields["dataset"], "--json", "--batch=3"))
    logged = {x[5:]: y for x, y in read_metric_records(run)[-1].items() if x.startswith("eval/")}
    assert (scores["count"], len(scores)) == (4, 2)
    assert scores == pytest.approx(logged, rel=1e-5)

    image, model, key = table.parent / "0.png", vit_jax.load(run), TASKS[fields["task"]][2]
    forward = model if key == "box" else model.features
    expected = pytest.approx(forward(vit_jax.preprocess(model, image))[0].tolist(), abs=1e-5)
    assert json.loads(cli("predict", run, image, "--json")) == {"path": str(image), key: expected}


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [1, 4])
def test_four_devices_match_one(trained, tmp_path, launch, fsdp):
    fields, reference = trained
    config, run = write_config(tmp_path, fsdp=fsdp, **fields), tmp_path / "run"
    wait_for_success(launch("train", "--config", config, "--workdir", run, *IMPORT, devices=4))
    for actual, expected in zip(
        read_metric_records(run), read_metric_records(reference), strict=True
    ):
        for name in ("train/loss", "train/gradient_norm"):
            assert actual[name] == pytest.approx(expected[name], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_sweep_selects_a_task_option_by_the_tasks_score(task, table, tmp_path, cli):
    option, values, _ = TASKS[task]
    (experiment := tmp_path / "experiment.py").write_text(
        "import runpy\n"
        "from vit_jax.sweeps import Experiment, Stage, grid\n"
        f"runpy.run_path({custom_tasks.__file__!r})\n"
        "def get_experiment(scale):\n"
        f"    tune = Stage('tune', {get_tiny_overrides(**get_fields(task, table))!r},\n"
        f"                 [grid({{{option!r}: {values}}})])\n"
        f"    final = Stage('final', {{'seed': 1}}, best_of=tune, choosing=[{option!r}])\n"
        "    return Experiment('Options', [tune, final])\n"
    )
    *tuned, final = json.loads(cli("sweep", experiment, "--workdir", tmp_path / "out", "--json"))
    metric, select = ("error", np.argmin) if task == "box-regression" else ("similarity", np.argmax)
    scores = [trial["results"][f"val/{metric}"] for trial in tuned]
    assert scores[0] != scores[1]
    group, name = option.split(".")
    config = json.loads((tmp_path / "out" / final["name"] / "config.json").read_text())
    assert config[group][name] == values[select(scores)]
    assert metric in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_box_regression_learns_through_random_crops(tmp_path):
    fields = get_fields("box-regression", custom_tasks.write_boxes(tmp_path / "data", 400))
    fields |= {"total_steps": 500, "checkpoint_every": None, "batch": 32, "model.depth": 2}
    # The mean box has an error of 1.7 pixels.
    assert vit_jax.train(create_tiny_config(**fields), tmp_path / "run")["eval/error"] < 1


def test_the_teacher_is_an_ema_of_the_student_and_the_loss_receives_the_step(table, tmp_path):
    fields = get_fields("ema-teacher", table) | {"checkpoint_every": 1, "pp.test": None}
    vit_jax.train(create_tiny_config(**fields), tmp_path)
    assert [record["train/step_index"] for record in read_metric_records(tmp_path)] == list(
        range(6)
    )
    student = get_numpy_weights(vit_jax.load(tmp_path))
    head = {"task_head.kernel": np.zeros((16, 8), "f"), "task_head.bias": np.zeros(8, "f")}
    before, after = (
        native.restore_trees(tmp_path / f"checkpoints/{step}", {"task_state": student | head})
        for step in (5, 6)
    )
    for name, array in student.items():
        expected = 0.9 * before["task_state"][name] + 0.1 * array
        np.testing.assert_allclose(after["task_state"][name], expected, atol=1e-6)
    assert not np.allclose(after["task_state"]["positions"], student["positions"], atol=1e-4)


@pytest.mark.slow
def test_the_contrastive_loss_and_gradient_do_not_depend_on_the_memory_limit(table, tmp_path):
    fields = get_fields("two-view", table) | {"pp.crop": 64, "model.depth": 6, "total_steps": 2}
    fields |= {"optimizer": "sgd", "grad_norm_clip": None, "warmup_steps": 0}
    gibibytes = vit_jax.plan_training(create_tiny_config(**fields))["bytes_per_device"] / 2**30
    limited = create_tiny_config(device_memory_gb=gibibytes, **fields)
    plan = vit_jax.plan_training(limited)
    assert (plan["accum_steps"], plan["remat"]) == (1, True)
    vit_jax.train(create_tiny_config(**fields), tmp_path / "unlimited")
    vit_jax.train(limited, tmp_path / "limited")
    np.testing.assert_allclose(*(read_train_losses(x) for x in tmp_path.iterdir()), rtol=1e-5)
    first, second = (get_numpy_weights(vit_jax.load(x)) for x in tmp_path.iterdir())
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-6)
    with pytest.raises(UserError, match="allows_micro_batches"):
        vit_jax.plan_training(limited | {"device_memory_gb": gibibytes / 100})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"two_view.temprature": 1}, "Did you mean 'two_view.temperature'"),
        ({"two_view.temperature": "hot"}, "two_view.temperature must be a number"),
        ({"ema_teacher.decay": 0.5}, "options of task=ema-teacher"),
        ({"label_smoothing": 0.1}, "label_smoothing .* task=two-view"),
    ],
)
def test_invalid_task_options_are_rejected(fields, message):
    with pytest.raises(UserError, match=message):
        parse_config(create_tiny_config(task="two-view", **fields))


@pytest.mark.parametrize(("page", "task"), [("extending", "box"), ("tasks", "mean-color")])
def test_the_documented_tasks_train(page, task, table, tmp_path):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text()
    (source := tmp_path / "example.py").write_text(re.search(r"(?s)```python(.*?)```", text)[1])
    import_file(source)
    fields = {"task": task, "dataset": str(table if task == "box" else table.parent)}
    vit_jax.train(create_tiny_config(total_steps=30, **fields), tmp_path / "run")
    losses = read_train_losses(tmp_path / "run")
    assert losses[-1] < losses[0] / 2


def test_only_a_task_without_options_may_be_named_like_a_config_field():
    vit_jax.register_task("distill", custom_tasks.TwoViewTask)
    assert parse_config({"task": "distill"}).task_options == NoOptions()
    vit_jax.register_task("distill", custom_tasks.Contrastive)
    with pytest.raises(UserError, match="options_group"):
        parse_config({"task": "distill"})


def test_an_unregistered_task_is_named_at_prediction(digits_run):
    model = vit_jax.load(digits_run)
    model.description = dataclasses.replace(model.description, task="unknown")
    with pytest.raises(UserError, match=r"task=unknown.*--import"):
        vit_jax.predict(model, [np.zeros((8, 8, 3), np.uint8)])


def test_a_custom_loss_is_six_frames_below_main_and_saves_a_plain_classifier(tmp_path, cli):
    functions = []

    class Recording(Classification):
        def loss(self, model, batch, key):
            frames = (x for x in inspect.stack(0) if x.filename.startswith(vit_jax.__path__[0]))
            functions[:] = [frame.function for frame in frames]
            return super().loss(model, batch, key)

    vit_jax.register_task("recording", Recording)
    config = write_config(tmp_path, task="recording")
    cli("train", "--config", config, "--workdir", tmp_path / "run")
    assert functions[-1] == "main"
    assert len(functions) <= 6, functions
    assert vit_jax.load(tmp_path / "run").description.task == "classification"
