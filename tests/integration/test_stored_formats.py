"""What an earlier release stored still loads, evaluates and resumes."""

import json
import shutil
from pathlib import Path

import pytest
from builders import assert_weights_bitwise_equal, read_metric_records

import vit_jax
from vit_jax.training.config import TrainConfig
from vit_jax.training.run_validation import list_changes

FIXTURES = Path(__file__).parents[1] / "fixtures" / "fe04b1e"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture
def release(tmp_path):
    """A writable copy of the fixtures, with the absolute data path that the release stored."""
    directory = shutil.copytree(FIXTURES, tmp_path / "release")
    for file in directory.glob("*/config.json"):
        config = json.loads(file.read_text()) | {"dataset": str(directory / "images")}
        file.write_text(json.dumps(config))
    return directory


def assert_resumes(run, images):
    logged = read_metric_records(run)
    metrics = vit_jax.train(EXPECTED["config"] | {"dataset": str(images)}, run)
    assert read_metric_records(run)[:4] == logged
    assert [record["step"] for record in read_metric_records(run)] == list(range(1, 9))
    for name in ("train/loss", "val/loss", "eval/loss", "eval/count"):
        assert metrics[name] == pytest.approx(EXPECTED["final_metrics"][name], rel=1e-4)


def test_a_stopped_run_resumes_to_the_result_of_the_release(release):
    assert_resumes(release / "stopped_run", release / "images")


def test_a_stopped_run_is_evaluated_on_its_test_split(release):
    assert vit_jax.evaluate(vit_jax.load(release / "stopped_run"), release / "images")["count"] == 2


@pytest.mark.parametrize("dataset", ["images", "packed"])
def test_a_native_checkpoint_has_the_scores_of_the_release(release, dataset):
    scores = vit_jax.evaluate(vit_jax.load(release / "native"), release / dataset, split="all")
    assert scores == pytest.approx(EXPECTED["native_scores"], rel=1e-4)


def test_a_finished_sweep_is_reported_and_no_trial_runs_again(release):
    def read_results():
        return {file: file.read_bytes() for file in release.glob("sweep/*/*/result.json")}

    before = read_results()
    trials = vit_jax.sweep(release / "experiment.py", release / "sweep")
    assert [trial["state"] for trial in trials] == ["finished"] * 3
    assert read_results() == before
    assert "Learning rates" in (release / "sweep/report.html").read_text()


def test_a_field_missing_from_a_stored_config_has_its_default():
    stored = TrainConfig().to_json()
    del stored["momentum"], stored["pp"]["flip"], stored["masking"]
    assert list_changes(stored, TrainConfig().to_json()) == []
    assert list_changes(stored, TrainConfig(momentum=0.5).to_json()) == ["momentum (0.9 -> 0.5)"]


@pytest.mark.parametrize("name", ["Project [2026]", "a\\b"])
def test_a_run_that_the_release_saved_under_a_special_path_resumes(release, name):
    run = shutil.copytree(release / "stopped_run", release / name / "run")
    # Reproduces the release's layout: no merged manifest, and arrays displaced by a backslash.
    for tree in (run / "checkpoints/4/weights", run / "checkpoints/4/optimizer"):
        (tree / "manifest.ocdbt").unlink()
        shutil.rmtree(tree / "d")
        if "\\" in name:
            displaced = release / "a/b/run/checkpoints/4.orbax-checkpoint-tmp"
            (displaced := displaced / f"{tree.name}.orbax-checkpoint-tmp").mkdir(parents=True)
            for entry in ("ocdbt.process_0", "_sharding"):
                (tree / entry).rename(displaced / entry)
    assert_weights_bitwise_equal(vit_jax.load(run), vit_jax.load(release / "stopped_run"))
    assert_resumes(run, release / "images")
