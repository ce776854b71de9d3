"""One config on any number of devices and hosts."""

import json
import math
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import (
    STOCHASTIC_OVERRIDES,
    create_tiny_config,
    read_metric_records,
    read_train_losses,
    wait_for_step,
    wait_for_success,
    write_config,
)

import vit_jax

# With 24 images a batch, a host's rows are not a whole number of loader chunks.
FIELDS = STOCHASTIC_OVERRIDES | dict(
    total_steps=20, batch=48, batch_eval=7, checkpoint_every=10, accum_steps=2
)
FIELDS |= {"pp.test": "test[:101]", "average_decay": 0.9}


@pytest.fixture(scope="module")
def single_device_run(tmp_path_factory):
    vit_jax.train(create_tiny_config(**FIELDS), run := tmp_path_factory.mktemp("one"))
    return run


def assert_same_run(run, reference):
    assert [record["step"] for record in read_metric_records(run)] == list(range(1, 21))
    np.testing.assert_allclose(
        read_train_losses(run), read_train_losses(reference), atol=1e-5, rtol=0
    )
    last, expected = read_metric_records(run)[-1], read_metric_records(reference)[-1]
    reloaded = vit_jax.evaluate(vit_jax.load(run), "digits", split="test[:101]")
    assert last["eval/count"] == 101
    assert [last["eval/loss"], reloaded["loss"]] == pytest.approx(
        [expected["eval/loss"]] * 2, abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [1, 4, 8])
def test_eight_devices_match_one_device_and_resume_on_one(
    tmp_path, launch, single_device_run, fsdp
):
    config, run = write_config(tmp_path, **FIELDS), tmp_path / "run"
    wait_for_success(
        launch("train", "--config", config, "--workdir", run, "--config.fsdp", fsdp, devices=8)
    )
    assert_same_run(run, single_device_run)
    (run / "checkpoints/20").rename(tmp_path / "aside")
    vit_jax.train(str(config), run)
    assert_same_run(run, single_device_run)


@pytest.mark.parametrize("fsdp", [1, 4])
@pytest.mark.slow
def test_two_processes_match_one_device_and_only_the_primary_prints(
    tmp_path, launch_pair, single_device_run, fsdp
):
    config, run = write_config(tmp_path, fsdp=fsdp, **FIELDS), tmp_path / "run"
    outputs = map(
        wait_for_success,
        launch_pair("train", "--config", config, "--workdir", run, "--json", devices=2),
    )
    first, second = outputs
    assert (json.loads(first), second) == (read_metric_records(run)[-1], "")
    assert len(list(run.glob("events.*"))) == 1
    assert_same_run(run, single_device_run)


@pytest.mark.slow
def test_two_processes_resume_one_devices_run(tmp_path, launch_pair, single_device_run):
    config, run = write_config(tmp_path, **FIELDS), tmp_path / "run [2026]"
    vit_jax.train(str(config), run)
    (run / "checkpoints/20").rename(tmp_path / "aside")
    list(
        map(
            wait_for_success,
            launch_pair("train", "--config", config, "--workdir", run, "--config.fsdp=2"),
        )
    )
    assert_same_run(run, single_device_run)


@pytest.mark.slow
def test_two_processes_evaluate_each_image_once(launch_pair, digits_run):
    first, _ = map(
        wait_for_success, launch_pair("eval", digits_run, "digits", "--batch=7", "--json")
    )
    assert json.loads(first) == pytest.approx(vit_jax.evaluate(vit_jax.load(digits_run), "digits"))


@pytest.mark.slow
def test_a_signal_to_one_process_saves_and_stops_both(tmp_path, launch_pair):
    config, run = write_config(tmp_path, total_steps=10**6), tmp_path / "run"
    pair = launch_pair("train", "--config", config, "--workdir", run)
    wait_for_step(run, 5, *pair)
    pair[1].terminate()
    assert [process.wait(60) for process in pair] == [128 + signal.SIGTERM] * 2
    assert (run / "checkpoints" / str(read_metric_records(run)[-1]["step"] + 1)).exists()


@pytest.mark.slow
@pytest.mark.parametrize("killed_index", [0, 1])
def test_a_dead_peer_ends_the_other_and_a_checkpoint_is_kept(tmp_path, launch_pair, killed_index):
    config, run = write_config(tmp_path, total_steps=10**6, checkpoint_every=20), tmp_path / "run"
    pair = launch_pair("train", "--config", config, "--workdir", run)
    wait_for_step(run, 45, *pair)
    pair.pop(killed_index).kill()
    _, stderr = pair[0].communicate(timeout=150)
    assert pair[0].returncode
    assert re.search("Another process of this job has died|another task died", stderr), stderr
    vit_jax.load(run)


@pytest.mark.slow
def test_a_second_job_on_the_workdir_is_refused_in_all_its_processes(tmp_path, launch, launch_pair):
    arguments = (
        "train",
        "--config",
        write_config(tmp_path, total_steps=10**6),
        "--workdir",
        tmp_path / "run",
    )
    wait_for_step(tmp_path / "run", 1, first := launch(*arguments))
    first.send_signal(signal.SIGSTOP)
    for process in launch_pair(*arguments):
        assert "Another process is training" in process.communicate(timeout=100)[1]
        assert process.returncode == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--coordinator=127.0.0.1:1", "needs --distributed"),
        ("--distributed --coordinator=127.0.0.1", "HOST:PORT"),
        ("--distributed --coordinator=127.0.0.1:1 --num-processes=2 --process-id=2", "from 0"),
    ],
)
def test_invalid_distributed_flags_are_rejected(cli_error, flags, message):
    assert message in cli_error("train", "--config=demo", "--workdir=unused", *flags.split())


def describe_compiled_steps():
    """Runs on 8 devices. The weights are larger than the activations, so XLA may gather either."""
    from vit_jax.models.description import Description
    from vit_jax.runtime import sharding
    from vit_jax.tasks.classification import Classification
    from vit_jax.training.compilation import compile_step
    from vit_jax.training.config import TrainConfig
    from vit_jax.training.program import TrainProgram

    task = Classification(Description.from_name("ViT-Ti/4", depth=3, image_size=8, num_classes=10))
    for fsdp, scan in ((1, False), (4, True), (8, False)):
        config = TrainConfig(batch=8, total_steps=9, fsdp=fsdp, scan=scan, remat=scan)
        program = TrainProgram(config, task, sharding.make_mesh(fsdp))
        [compiled] = compile_step(program).executables.values()
        state = program.create_state({}).to_trees()
        shards = [x.addressable_shards[0].data for tree in state.values() for x in tree.values()]
        summary = {"state_bytes": sum(x.nbytes for x in shards), "text": compiled.as_text()}
        print(json.dumps(summary | {"sizes": [x.size for x in state["weights"].values()]}))


@pytest.mark.slow
def test_fsdp_gathers_weights_not_activations_and_state_falls_as_one_over_n():
    script = "from integration import test_parallel; test_parallel.describe_compiled_steps()"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], env=environment
    )
    whole, *sharded = map(json.loads, output.splitlines())
    for fsdp, summary in zip((4, 8), sharded, strict=True):
        assert summary["state_bytes"] == pytest.approx(whole["state_bytes"] / fsdp, rel=1e-3)
        shapes = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather", summary["text"])
        gathered = {math.prod(map(int, shape.split(","))) for shape in shapes}
        # q, k and v may be gathered separately, and a scan may gather all layers' vectors.
        assert 192 * 768 in gathered
        assert gathered <= {*summary["sizes"], 192 * 192, 3 * 192, 3 * 576, 3 * 768}
        assert " all-to-all(" not in summary["text"]
