"""A run resumes after signals, crashes, full disks and damaged checkpoints."""

import multiprocessing
import resource
import shutil
import signal
import time

import numpy as np
import psutil
import pytest
from builders import (
    STOCHASTIC_OVERRIDES,
    assert_weights_bitwise_equal,
    create_tiny_config,
    read_metric_records,
    read_train_losses,
    wait_for_step,
    write_config,
    write_images,
)

import vit_jax
from vit_jax import UserError
from vit_jax.workdir import list_checkpoint_steps

LONG_RUN = STOCHASTIC_OVERRIDES | dict(total_steps=600, average_decay=0.9)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    vit_jax.train(create_tiny_config(**LONG_RUN), run := tmp_path_factory.mktemp("unbroken"))
    return run


def assert_resumes_to(uninterrupted, run):
    vit_jax.train(create_tiny_config(**LONG_RUN), run)
    for weights in ("last", "average"):
        assert_weights_bitwise_equal(
            vit_jax.load(run, weights=weights), vit_jax.load(uninterrupted, weights=weights)
        )
    assert [record["step"] for record in read_metric_records(run)] == list(range(1, 601))
    assert read_train_losses(run) == read_train_losses(uninterrupted)


def test_sigterm_and_ctrl_c_save_and_sigkill_loses_only_the_last_steps(
    tmp_path, launch, uninterrupted
):
    config, run = write_config(tmp_path, checkpoint_every=100, **LONG_RUN), tmp_path / "run"
    for step, number in ((20, signal.SIGTERM), (120, signal.SIGINT), (320, signal.SIGKILL)):
        wait_for_step(run, step, process := launch("train", "--config", config, "--workdir", run))
        process.send_signal(number)
        _, stderr = process.communicate(timeout=60)
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            assert list_checkpoint_steps(run)[-1] >= read_metric_records(run)[-1]["step"] >= step
            assert f"Stopping at step {list_checkpoint_steps(run)[-1]}." in stderr
    assert_resumes_to(uninterrupted, run)


@pytest.mark.slow
def test_weights_are_bitwise_identical_after_50_random_kills(tmp_path, uninterrupted):
    # Forking from a process that has imported everything avoids 50 slow starts.
    context, rng = multiprocessing.get_context("forkserver"), np.random.default_rng(0)
    context.set_forkserver_preload(["vit_jax.training.trainer", "tensorboardX", "sklearn.datasets"])
    run, kills_during_save = tmp_path / "run", 0

    def is_saving():
        return any(run.glob("checkpoints/*tmp*"))

    def get_log_size():
        return sum(file.stat().st_size for file in run.glob("events.*"))

    for stage in rng.choice(["starting", "training", "saving"], 50, p=[0.2, 0.4, 0.4]):
        config = create_tiny_config(checkpoint_every=4, **LONG_RUN)
        before, process = get_log_size(), context.Process(target=vit_jax.train, args=(config, run))
        process.start()
        while stage != "starting" and not (
            get_log_size() > before + 1000 and (stage == "training" or is_saving())
        ):
            assert process.is_alive()
            time.sleep(0.001)
        time.sleep(rng.uniform(0, {"starting": 1.5, "training": 1, "saving": 0.05}[stage]))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        kills_during_save += stage != "starting" and is_saving()
    assert kills_during_save >= 5
    assert list_checkpoint_steps(run)[-1] > 40
    assert_resumes_to(uninterrupted, run)


def test_checkpoints_are_saved_at_a_time_interval(tmp_path):
    record = vit_jax.train(create_tiny_config(checkpoint_minutes=1e-9), tmp_path)
    assert list_checkpoint_steps(tmp_path) == [5, 6]
    assert record["train/seconds_saving"] > 0


@pytest.mark.slow
def test_a_full_disk_prints_one_line_and_the_run_resumes(tmp_path, launch, uninterrupted):
    config, run = write_config(tmp_path, checkpoint_every=20, **LONG_RUN), tmp_path / "run"
    wait_for_step(run, 50, process := launch("train", "--config", config, "--workdir", run))
    # From here on no file can grow: the log, the events and the checkpoints all fail.
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 2
    assert "too large" in stderr.splitlines()[-1]
    assert list_checkpoint_steps(run)
    assert_resumes_to(uninterrupted, run)


@pytest.mark.slow
def test_a_dead_data_worker_prints_one_line_and_loses_no_step(tmp_path, launch, uninterrupted):
    config, run = write_config(tmp_path, workers=5, **LONG_RUN), tmp_path / "run"
    wait_for_step(run, 5, process := launch("train", "--config", config, "--workdir", run))
    children = psutil.Process(process.pid).children()
    next(child for child in children if "spawn_main" in " ".join(child.cmdline())).kill()
    _, stderr = process.communicate(timeout=100)
    assert process.returncode == 2
    assert "vit-jax: error: A data worker died" in stderr
    assert list_checkpoint_steps(run) == [read_metric_records(run)[-1]["step"]]
    assert_resumes_to(uninterrupted, run)


def test_a_corrupt_training_image_loses_no_step(tmp_path):
    data = write_images(
        tmp_path / "data", {f"{s}/{c}": 99 for s in ("train", "test") for c in "ab"}
    )
    png = (data / "train/a/3.png").read_bytes()  # Its header stays valid, so only decoding fails.
    (data / "train/a/3.png").write_bytes(png[:41] + bytes(99) + png[140:])
    with pytest.raises(UserError, match=r"train/a/3\.png"):
        vit_jax.train(create_tiny_config(dataset=data, total_steps=20), tmp_path / "run")
    assert list_checkpoint_steps(tmp_path / "run") == [
        read_metric_records(tmp_path / "run")[-1]["step"]
    ]


def find_largest_file(directory):
    return max((x for x in directory.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)


def flip_bit(checkpoint):
    for file in (checkpoint / "weights").rglob("d/*"):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)


DAMAGE = {
    "truncated": lambda checkpoint: find_largest_file(checkpoint / "optimizer").write_bytes(b"\0"),
    "changed": flip_bit,
    "no metadata": lambda checkpoint: (checkpoint / "_CHECKPOINT_METADATA").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_quarantined_and_the_previous_one_is_restored(
    digits_run, tmp_path, damage
):
    run = shutil.copytree(digits_run, tmp_path / "run")
    DAMAGE[damage](run / "checkpoints/40")
    vit_jax.train(create_tiny_config(total_steps=40, progress_every=10), run)
    assert len(list(run.glob("damaged/40-*"))) == 1
    assert_weights_bitwise_equal(vit_jax.load(run), vit_jax.load(digits_run))
    assert read_train_losses(run) == read_train_losses(digits_run)


def test_if_every_checkpoint_is_damaged_nothing_is_moved_or_dropped(digits_run, tmp_path):
    run = shutil.copytree(digits_run, tmp_path / "run")
    for checkpoint in (run / "checkpoints").iterdir():
        flip_bit(checkpoint)
    with pytest.raises(UserError, match="may be damaged"):
        vit_jax.train(create_tiny_config(total_steps=40), run)
    assert (list_checkpoint_steps(run), read_metric_records(run)) == (
        [30, 40],
        read_metric_records(digits_run),
    )


@pytest.fixture
def unfinished(digits_run, tmp_path):
    """A run that was killed during its last save."""
    run = shutil.copytree(digits_run, tmp_path / "run")
    (run / "checkpoints" / "40").rename(run / "checkpoints" / "40.orbax-checkpoint-tmp")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4')
    return run


def test_a_partially_written_checkpoint_is_ignored(unfinished, digits_run):
    vit_jax.train(create_tiny_config(total_steps=40, progress_every=10), unfinished)
    assert_weights_bitwise_equal(vit_jax.load(unfinished), vit_jax.load(digits_run))
    assert read_train_losses(unfinished) == read_train_losses(digits_run)


def test_runtime_settings_may_change_on_resumption(unfinished, digits_run):
    changes = dict(accum_steps=2, workers=1, eval_every=5, checkpoint_every=7, batch_eval=9)
    record = vit_jax.train(create_tiny_config(total_steps=40, **changes), unfinished)
    assert record["eval/loss"] == pytest.approx(
        read_metric_records(digits_run)[-1]["eval/loss"], abs=1e-4
    )


def test_other_changes_are_refused_by_name_and_nothing_is_touched(unfinished):
    def read_files():
        return {file: file.read_bytes() for file in unfinished.rglob("*") if file.is_file()}

    before = read_files()
    with pytest.raises(UserError, match=r"base_lr \(0.003 -> 0.1\), model.depth \(1 -> 2\)\."):
        vit_jax.train(
            create_tiny_config(total_steps=40, base_lr=0.1, **{"model.depth": 2}), unfinished
        )
    assert read_files() == before


def test_a_second_process_cannot_lock_the_workdir(tmp_path, launch):
    config = write_config(tmp_path, total_steps=10**6)
    process = launch("train", "--config", config, "--workdir", tmp_path / "run")
    while not (tmp_path / "run" / "metrics.jsonl").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)
    with pytest.raises(UserError, match="Another process"):
        vit_jax.train(str(config), tmp_path / "run")


def test_a_loss_that_is_not_finite_stops_the_run_at_its_last_good_checkpoint(tmp_path):
    config = create_tiny_config(base_lr=1e30, warmup_steps=1, checkpoint_every=1, optimizer="sgd")
    with pytest.raises(UserError, match=r"(nan|inf) at step 3"):
        vit_jax.train(config, tmp_path)
    assert max(directory.name for directory in (tmp_path / "checkpoints").iterdir()) == "2"


def test_a_failed_background_save_fails_the_run(tmp_path, monkeypatch, cli_error):
    import orbax.checkpoint._src.path.atomicity as atomicity

    async def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(atomicity.AtomicRenameTemporaryPath, "finalize", raise_disk_full)
    message = cli_error("train", "--config", write_config(tmp_path), "--workdir", tmp_path / "run")
    assert "No space left" in message
