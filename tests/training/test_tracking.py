"""The launch record, the metrics callback and the experiment trackers."""

import hashlib
import json
import shutil
import subprocess
import sys

import jax
import pytest
from builders import create_tiny_config, read_metric_records, wait_for_success, write_config

import vit_jax
from vit_jax import UserError
from vit_jax.workdir import list_checkpoint_steps


def test_a_launch_records_its_command_commit_files_and_versions(tmp_path, launch):
    helper, config = tmp_path / "helper.py", write_config(tmp_path)
    helper.write_text("VALUE = 1\n")
    config.write_text(f"import helper\n{config.read_text()}")
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--message=test"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    helper.write_text("VALUE = 2\n")
    wait_for_success(launch("train", f"--config={config}", f"--workdir={tmp_path}/run"))

    [record] = json.loads((tmp_path / "run/launches.json").read_text())["launches"]
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert record["git"][str(tmp_path)] == {"commit": commit, "is_modified": True}
    assert record["files"] == {
        str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in (helper, config)
    }
    assert record["command"][-3:-1] == ["train", f"--config={config}"]
    assert (record["versions"]["jax"], record["hardware"]["device"]) == (jax.__version__, "cpu")


def test_the_callback_receives_each_record_and_its_exception_loses_no_step(tmp_path):
    received = []

    def on_metrics(step, metrics):
        received.append({"step": step, **metrics})
        if step == 3:
            raise LookupError

    with pytest.raises(LookupError):
        vit_jax.train(create_tiny_config(), tmp_path, on_metrics)
    assert list_checkpoint_steps(tmp_path) == [3]
    vit_jax.train(create_tiny_config(), tmp_path, on_metrics)
    assert received == read_metric_records(tmp_path)
    assert [record["step"] for record in received] == [1, 2, 3, 4, 5, 6]


def test_a_tracker_without_its_extra_is_rejected_before_any_write(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"vit-jax\[wandb\]"):
        vit_jax.train(create_tiny_config(tracker="wandb"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def train_with_one_resumption(tracker, workdir):
    config = create_tiny_config(tracker=tracker, checkpoint_every=3)
    vit_jax.train(config, workdir)
    shutil.rmtree(workdir / "checkpoints/6")
    vit_jax.train(config, workdir)
    return {record["step"]: record["train/loss"] for record in read_metric_records(workdir)}


@pytest.mark.peers
def test_mlflow_receives_one_run_across_resumption(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    import mlflow

    losses = train_with_one_resumption("mlflow", tmp_path / "run")
    client = mlflow.MlflowClient()
    [run] = client.search_runs(["0"])
    assert (run.info.status, run.data.params["model.name"]) == ("FINISHED", "ViT-Ti/4")
    history = client.get_metric_history(run.info.run_id, "train/loss")
    assert {metric.step: metric.value for metric in history} == losses


@pytest.mark.peers
def test_wandb_logs_one_run_offline_across_resumption(tmp_path, monkeypatch):
    variables = {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}
    variables |= dict.fromkeys(("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path))
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    try:
        losses = train_with_one_resumption("wandb", tmp_path / "run")
    finally:
        wandb.teardown()
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    run_id = json.loads((tmp_path / "run/tracker.json").read_text())["wandb"]
    assert {log.name for log in logs} == {f"run-{run_id}.wandb"}
    content = b"".join(log.read_bytes() for log in logs)
    assert all(json.dumps(loss).encode() in content for loss in losses.values())
