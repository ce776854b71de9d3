import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from builders import (
    assert_weights_bitwise_equal,
    create_tiny_config,
    format_config_flags,
    get_tiny_overrides,
    read_metric_records,
    wait_for_step,
    wait_for_success,
    write_config,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import loguniform

import vit_jax
from vit_jax import UserError
from vit_jax.sweeps import Experiment, Stage, cases, grid, random_search, seeds, zipped
from vit_jax.sweeps.trials import expand_trials, resolve_trial

ROOT = Path(__file__).parents[2]
SPLITS = {"pp.train": "train[:90%]", "pp.val": "train[90%:]"}


def write_experiment(directory, body, **changes):
    lines = "".join(f"    {line}\n" for line in body.strip().splitlines())
    file = directory / "study.py"
    header = f"from vit_jax.sweeps import *\nTINY = {get_tiny_overrides(**changes)!r}\n"
    file.write_text(f"{header}def get_experiment(scale, option=''):\n{lines}")
    return file


def write_single_stage_experiment(directory, axis, **changes):
    return write_experiment(
        directory, f"return Experiment('', [Stage('a', TINY, [{axis}])])", **changes
    )


def expand_stages(*stages):
    return expand_trials(Experiment("", stages), ROOT, {})


def test_axes_form_a_cartesian_product_and_zipped_fields_are_paired():
    axes = [grid({"base_lr": [1, 2]}), zipped({"batch": [8, 16], "total_steps": [4, 2]}), seeds(3)]
    trials = expand_stages(Stage("a", {"total_epochs": 1, "pp": {"crop": 8}}, axes))
    assert len(trials) == 12
    assert {x.settings["batch"] * x.settings["total_steps"] for x in trials} == {32}
    assert trials[-1].settings == {
        "pp.crop": 8,
        "base_lr": 2,
        "batch": 16,
        "total_steps": 2,
        "seed": 2,
    }


def test_a_longer_random_search_keeps_its_earlier_samples():
    ranges = {"base_lr": loguniform(1e-4, 1e-2), "optimizer": ["sgd", "muon"]}
    assert random_search(20, ranges)[:5] == random_search(5, ranges)
    assert all(1e-4 <= x.settings["base_lr"] <= 1e-2 for x in random_search(20, ranges))


@given(st.text("aB/_ .\\<é\0", max_size=200))
def test_any_label_maps_to_a_unique_directory_inside_the_sweep(label):
    trials = expand_stages(Stage("..", axes=[cases("x", {f"{label}<": {}, f"{label}>": {}})]))
    assert len({trial.name for trial in trials}) == 2
    for trial in trials:
        assert re.fullmatch(r"[\w-]+/x=[\w.-]{,130}", trial.name, re.ASCII)


def test_selection_uses_the_mean_validation_score_over_seeds():
    tune = Stage("tune", axes=[grid({"batch": [8, 16], "base_lr": [1, 2, 3]}), seeds(2)])
    trials = expand_stages(tune, Stage("final", {"pp.val": "none"}, best_of=tune))
    # Learning rate 1 has the best test score, 2 the best single seed, and 3 the best mean.
    scores = {1: (0.5, 0.5), 2: (0.9, 0.3), 3: (0.7, 0.7)}
    outcomes = {
        x.name: {
            "order": resolve_trial(x, {}),
            "results": {
                "val/top1": scores[x.labels["base_lr"]][x.labels["seed"]],
                "eval/top1": 1 / x.labels["base_lr"],
            },
        }
        for x in trials[:12]
    }
    finals = [resolve_trial(x, outcomes)["settings"] for x in trials[12:]]
    assert [(x["batch"], x["base_lr"], x["pp.val"]) for x in finals] == [
        (8, 3, "none"),
        (16, 3, "none"),
    ]
    with pytest.raises(UserError, match="Only the validation split"):
        Stage("final", best_of=tune, by="eval/top1")


@pytest.mark.parametrize(
    ("axis", "flags", "message"),
    [
        ("grid({'base_rl': [1]})", [], "Did you mean 'base_lr'"),
        ("grid({'base_lr': 1})", [], "a list of values"),
        ("grid({'base_lr': [1, 1]})", [], "Two trials"),
        ("zipped({'batch': [1, 2], 'seed': [1]})", [], "batch has 2, seed has 1"),
        ("grid({'batch': range(1, 999)}), seeds(999)", [], "limited to 10,000"),
        ("seeds(2)", ["--config.seed=4"], "varies seed"),
        ("seeds(2)", ["--set", "opton=1"], "Did you mean 'option'"),
        ("seeds(2)", ["--gpus=1"], "needs --slurm"),
        ("seeds(2)", ["--config.dataset=jft"], "Name your data"),
    ],
)
def test_invalid_input_is_rejected_before_anything_is_written(
    tmp_path, cli_error, axis, flags, message
):
    assert message in cli_error(
        "sweep",
        write_single_stage_experiment(tmp_path, axis),
        "--workdir",
        tmp_path / "out",
        *flags,
    )
    assert not (tmp_path / "out").exists()


def test_a_nonempty_workdir_is_rejected(tmp_path, cli_error):
    assert "not empty" in cli_error(
        "sweep", write_single_stage_experiment(tmp_path, "seeds(1)"), "--workdir", tmp_path
    )


def test_total_flops_sets_the_steps(tmp_path):
    axis = "grid({'total_flops': [1e9], 'model.width': [16, 32]})"
    small, large = vit_jax.plan_sweep(write_single_stage_experiment(tmp_path, axis))["trials"]
    assert small["steps"] > large["steps"]
    for trial in (small, large):
        assert trial["flops"] == pytest.approx(1e9, rel=0.5 / trial["steps"])


def test_stages_run_in_order_and_a_failed_trial_fails_only_its_dependents(tmp_path, cli_error):
    body = """
first = Stage('first', TINY, [grid({'model.heads': [2, 3]})])
tuning = {k: x for k, x in TINY.items() if 'model' not in k}
tune = Stage('tune', tuning, [grid({'base_lr': [1e-7, 1e-2]})], after=first)
return Experiment('', [first, tune, Stage('test', {'total_steps': 9}, best_of=tune)])
"""
    file, workdir = write_experiment(tmp_path, body, **SPLITS, total_steps=30), tmp_path / "out"
    trials = {x["name"]: x for x in vit_jax.sweep(file, workdir)}
    assert {x["state"] for name, x in trials.items() if "heads=2" in name} == {"finished"}
    assert "must divide its width" in trials["first/model.heads=3"]["failure"]
    assert "which failed" in trials["test/model.heads=3"]["failure"]
    final = trials["test/model.heads=2"]
    assert (final["labels"]["base_lr"], final["results"]["step"]) == (1e-2, 9)
    config = json.loads((workdir / final["name"] / "config.json").read_text())
    assert config["pretrained"] == str(workdir / "first/model.heads=2")
    assert final["results"]["pretrain_flops"] == trials["first/model.heads=2"]["results"]["flops"]
    assert "4 of 8 trials have not finished" in (workdir / "report.html").read_text()

    assert "batch (16 -> 8)" in cli_error("sweep", file, "--workdir", workdir, "--config.batch=8")


@pytest.mark.slow
def test_eight_learning_rates_compile_once_and_match_standalone_runs_bitwise(
    tmp_path, launch, monkeypatch
):
    learning_rates = [round(1e-3 * 1.5**power, 5) for power in range(8)]
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    file = write_single_stage_experiment(
        tmp_path, f"grid({{'base_lr': {learning_rates}}})", **{"model.dropout": 0.1}
    )
    trials = json.loads(
        wait_for_success(launch("sweep", file, "--workdir", tmp_path / "all", "--json"))
    )
    planned = vit_jax.plan_sweep(file)["trials"]
    assert [x["results"]["flops"] for x in trials] == [x["flops"] for x in planned]
    config = write_config(tmp_path, **{"model.dropout": 0.1})
    for learning_rate, trial in zip(learning_rates, trials, strict=True):
        standalone_workdir = tmp_path / str(learning_rate)
        wait_for_success(
            launch(
                "train",
                "--config",
                config,
                "--workdir",
                standalone_workdir,
                *format_config_flags({"base_lr": learning_rate}),
            )
        )
        assert_weights_bitwise_equal(
            vit_jax.load(standalone_workdir), vit_jax.load(tmp_path / "all" / trial["name"])
        )
    assert len(list(tmp_path.glob("cache/jit_train_step-*cache"))) == 1


def test_a_run_that_reuses_a_compiled_step_uses_its_own_hyperparameters(tmp_path):
    base = dict(weight_decay=0.1, optimizer="sgd", **{"model.dropout": 0.1})
    changes = [{}, {"seed": 1}, {"base_lr": 0.1}, {"weight_decay": 9}, {"grad_norm_clip": 0.01}]
    records = [
        vit_jax.train(create_tiny_config(**base | x), tmp_path / str(i))
        for i, x in enumerate(changes)
    ]
    assert len({record["eval/loss"] for record in records}) == len(changes)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_sweep_with_a_custom_block_resumes_after_a_signal_and_evaluates(tmp_path, launch, how):
    """Uses the example files in docs/sweeps.md."""
    snippets = re.findall(
        r"```python\n# (\S+)\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.S
    )
    for name, code in snippets:
        (tmp_path / name).write_text(code)
    workdir = tmp_path / "out"
    command = ["sweep", tmp_path / "my_study.py", "--workdir", workdir, "--json"]
    command += format_config_flags({"checkpoint_every": 50, "progress_every": 1})
    first, second = (workdir / x["name"] for x in vit_jax.plan_sweep(command[1])["trials"][:2])
    sweep = launch(*command)
    wait_for_step(second, 120, sweep)
    workers = psutil.Process(sweep.pid).children()
    sweep.send_signal(how)
    sweep.communicate()
    assert all(x.status() == "zombie" for x in psutil.wait_procs(workers, timeout=5)[1])
    before = {file: file.stat().st_mtime_ns for file in first.rglob("*")}
    reached = read_metric_records(second)[-1]["step"]

    trials = json.loads(wait_for_success(launch(*command)))
    assert {x["state"] for x in trials} == {"finished"}
    assert before == {file: file.stat().st_mtime_ns for file in first.rglob("*")}
    resumed = int(re.search(r"Resuming from step (\d+)", (second / "log.txt").read_text())[1])
    assert resumed >= (reached if how == signal.SIGTERM else 50)  # SIGTERM loses no step.
    evaluation = (
        "eval",
        workdir / trials[-1]["name"],
        "digits",
        "--import",
        tmp_path / "my_block.py",
    )
    assert (
        json.loads(wait_for_success(launch(*evaluation, "--json")))["top1"]
        == trials[-1]["results"]["eval/top1"]
    )


@pytest.mark.slow
def test_a_trial_that_kills_its_process_fails_alone(tmp_path):
    body = """
import os
def act(recipe, directory):
    return {'cores': sorted(os.sched_getaffinity(0))} if recipe.seed else os.kill(os.getpid(), 9)
return Experiment('', [Stage('a', TINY, [seeds(4)], action=act)])
"""
    trials = vit_jax.sweep(write_experiment(tmp_path, body), tmp_path / "out", parallel=2)
    assert [x["state"] for x in trials] == ["failed", "finished", "finished", "finished"]
    assert all(len(x["results"]["cores"]) < len(os.sched_getaffinity(0)) for x in trials[1:])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("sbatch"), reason="needs Debian's slurm-wlm")
def test_slurm_runs_a_sweep_and_requeues_a_trial_at_its_time_limit(tmp_path):
    body = """
first = Stage('first', TINY | {'total_steps': 1500})
tuning = {k: x for k, x in TINY.items() if 'model' not in k}
return Experiment('', [first, Stage('then', tuning, after=first)])
"""
    workdir, log = tmp_path / "out", (tmp_path / "log").open("w+")
    sweep = [sys.executable, "-m", "vit_jax", "sweep", write_experiment(tmp_path, body)]
    sweep += ["--workdir", workdir, "--slurm", "--partition=main", "--time=10"]
    command = [ROOT / "scripts/with-slurm", *sweep]
    with log, subprocess.Popen(command, stdout=log, stderr=log) as cluster:
        wait_for_step(workdir / "first/only", 20, cluster)
        [inner] = [x for x in psutil.Process(cluster.pid).children() if "sweep" in x.cmdline()]
        job, environment = (workdir / "first/only/slurm_job.txt").read_text(), inner.environ()
        subprocess.run(["scancel", "--signal=USR2", job], env=environment, check=True)
        while cluster.poll() is None:  # Slurm would hold a requeued job back for two minutes.
            release = ["scontrol", "update", f"JobId={job}", "StartTime=now"]
            subprocess.run(release, env=environment, capture_output=True)
            time.sleep(2)
    assert cluster.returncode == 0, (tmp_path / "log").read_text()
    stopped, resumed = re.findall(
        r"(?:Stopping at|Resuming from) step (\d+)", (workdir / "first/only/log.txt").read_text()
    )
    assert 20 <= int(stopped) == int(resumed) < 1500
    assert (workdir / "first/only/slurm_job.txt").read_text() == job
    assert (workdir / "then/only/result.json").exists()
