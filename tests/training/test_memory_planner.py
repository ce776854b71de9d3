"""The memory plan, the dry run, utilization and profiling."""

import json
import shutil

import jax
import numpy as np
import psutil
import pytest
from builders import (
    create_tiny_config,
    read_metric_records,
    read_train_losses,
    wait_for_step,
    wait_for_success,
    write_config,
)

import vit_jax
from vit_jax import UserError
from vit_jax.runtime import hardware

LARGE_ACTIVATIONS = {"pp.crop": 64, "model.depth": 6, "batch": 8, "total_steps": 3, "pp.test": None}


@pytest.mark.slow
def test_lower_memory_limits_accumulate_then_rematerialize_then_fail_with_equal_losses(tmp_path):
    def plan(**fields):
        return vit_jax.plan_training(create_tiny_config(**LARGE_ACTIVATIONS, **fields))

    whole, one_image = plan(), plan(accum_steps=8)["bytes_per_device"] / 2**30
    halved, tight = plan(device_memory_gb=4.5 * one_image), plan(device_memory_gb=one_image)
    choices = [(x["accum_steps"], x["remat"]) for x in (whole, halved, tight)]
    assert choices[:2] == [(1, False), (pytest.approx(3, abs=1), False)]
    assert tight["remat"]
    assert all(x["bytes_per_device"] <= x["device_bytes"] for x in (halved, tight))
    with pytest.raises(UserError, match=r"A step needs .* Raise fsdp"):
        plan(device_memory_gb=one_image / 100)

    vit_jax.train(create_tiny_config(**LARGE_ACTIVATIONS), tmp_path / "whole")
    vit_jax.train(
        create_tiny_config(device_memory_gb=one_image, scan=True, **LARGE_ACTIVATIONS),
        tmp_path / "tight",
    )
    np.testing.assert_allclose(
        read_train_losses(tmp_path / "tight"), read_train_losses(tmp_path / "whole"), atol=1e-5
    )


def test_a_dry_run_of_the_paper_config_needs_no_data_or_weights_and_plans_under_5_gib(
    tmp_path, cli
):
    before = sum(x.nbytes for x in jax.live_arrays())
    summary = json.loads(
        cli(
            "train",
            "--config=vit:b16,cifar10",
            "--workdir",
            tmp_path / "run",
            "--dry-run",
            "--json",
        )
    )
    assert sum(x.nbytes for x in jax.live_arrays()) < before + 2**20
    assert not (tmp_path / "run").exists()
    assert summary["config"]["total_steps"] == 10_000
    assert summary["parameters"] == 86_567_656 - 990 * 769 + (577 - 197) * 768
    assert summary["training_flops"] == 3 * 512 * 10_000 * summary["forward_flops"]
    assert summary["state_bytes_per_device"] == pytest.approx(6 * summary["parameters"])
    assert summary["bytes_per_device"] < 5 * 2**30


@pytest.mark.slow
def test_a_dry_run_plans_for_simulated_devices(tmp_path, launch):
    config = write_config(tmp_path, batch=64, fsdp=8, device_memory_gb=16)
    output = wait_for_success(launch("train", "--config", config, "--dry-run", "--devices=32"))
    assert all(
        word in output
        for word in ("base_lr", "parameters", "FLOPs", "4 replicas x 8 fsdp", "16.0 GiB")
    )


def test_utilization_is_logged_if_peak_flops_are_known_and_profiling_writes_a_trace(
    tmp_path, monkeypatch, digits_run
):
    assert "train/utilisation" not in read_metric_records(digits_run)[-1]
    monkeypatch.setattr(hardware, "get_peak_flops", lambda dtype: 1e9)
    record = vit_jax.train(create_tiny_config(profile_steps=2), tmp_path)
    multiply_adds = 4 * 48 * 16 + (4 * 5 * 16**2 + 2 * 5 * 16 * 32 + 2 * 5**2 * 16) + 16 * 10
    assert record["train/utilisation"] == pytest.approx(
        6 * multiply_adds * record["train/images_per_second"] / 1e9
    )
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))


@pytest.mark.slow
def test_memory_is_constant_over_10000_steps(tmp_path, launch):
    fields = dict(total_steps=10**6, progress_every=100, checkpoint_every=500, eval_every=500)
    process = launch(
        "train", "--config", write_config(tmp_path, **fields), "--workdir", tmp_path / "run"
    )
    sizes = []
    for step in (2400, 12_400):
        wait_for_step(tmp_path / "run", step, process)
        sizes.append(psutil.Process(process.pid).memory_info().rss)
    assert sizes[1] < 1.03 * sizes[0]


@pytest.mark.slow
def test_vit_h14_takes_three_adamw_steps_on_a_small_machine(tmp_path, launch):
    if psutil.virtual_memory().total < 22 * 2**30:
        pytest.skip("needs 24 GB of memory")
    (config := tmp_path / "huge.py").write_text(
        "def get_config():\n"
        "    return dict(dataset='digits', model=dict(name='ViT-H/14'), pp=dict(test='test[:2]'),\n"
        "                batch=2, total_steps=3, warmup_steps=0, base_lr=1e-5, progress_every=1)\n"
    )
    wait_for_success(launch("train", "--config", config, "--workdir", tmp_path / "run"))
    losses = read_train_losses(tmp_path / "run")
    assert len(set(losses)) == 3
    assert losses[0] == pytest.approx(np.log(10))
    shutil.rmtree(tmp_path / "run")  # It is 7 GB.
