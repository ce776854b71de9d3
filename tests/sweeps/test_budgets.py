"""Budgets as branches, successive halving, and what a dry run lists."""

import json
import re
from pathlib import Path

import pytest
from builders import assert_weights_bitwise_equal, create_tiny_config, get_tiny_overrides

import vit_jax
from vit_jax import UserError
from vit_jax.sweeps import Experiment, Stage, grid
from vit_jax.sweeps.planning import resolve_planned_trials
from vit_jax.sweeps.trials import expand_trials

FIELDS = {"decay_type": "constant", "warmup_steps": 1, "cooldown_fraction": 0.25}
FIELDS |= {"pp.train": "train[:90%]", "pp.val": "train[90%:]"}
STAGES = """
    axes = [grid({'total_steps': [16, 4, 8]}), grid({'base_lr': [0, 1e-6, 1e-2, 1e-4]})]
    tune = Stage('tune', FIELDS, axes, budgets='total_steps', halving=2, by='val/loss')
    test = Stage('test', {'total_steps': 2}, best_of=tune, by='val/loss')
    return Experiment('', [tune, test])
"""


def write_experiment(directory, **changes):
    fields = get_tiny_overrides(**FIELDS | changes)
    text = f"from vit_jax.sweeps import *\nFIELDS = {fields!r}\ndef get_experiment(scale):{STAGES}"
    (directory / "study.py").write_text(text)
    return directory / "study.py"


def test_halving_continues_the_best_trials_from_their_checkpoints(tmp_path, cli):
    experiment, workdir = write_experiment(tmp_path), tmp_path / "sweep"
    trials = json.loads(cli("sweep", experiment, "--workdir", workdir, "--json"))
    finished = [x for x in trials if x["state"] == "finished"]
    assert {x["state"] for x in trials} == {"finished", "stopped"}
    assert [(x["labels"].get("total_steps"), x["labels"]["base_lr"]) for x in finished[4:]] == [
        (8, 1e-2),
        (8, 1e-4),
        (16, 1e-2),
        (None, 1e-2),
    ]
    vit_jax.train(create_tiny_config(**FIELDS, total_steps=16, base_lr=1e-2), tmp_path / "run")
    longest = vit_jax.load(workdir / "tune/total_steps=16,base_lr=0.01")
    assert_weights_bitwise_equal(longest, vit_jax.load(tmp_path / "run"))

    plan = vit_jax.plan_sweep(experiment)
    assert sum(x["steps"] for x in plan["trials"]) == 4 * 4 + 2 * (8 - 3) + (16 - 6) + 2
    spent = sum(x["results"]["flops"] - x["results"].get("shared_flops", 0) for x in finished)
    assert plan["flops"] == pytest.approx(spent)
    assert "have not finished" not in (workdir / "report.html").read_text()
    assert json.loads(cli("sweep", experiment, "--workdir", workdir, "--json")) == trials


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"decay_type": "cosine"}, "decay_type=cosine"), ({"warmup_steps": None}, "Set warmup_steps")],
)
def test_budgets_that_cannot_share_steps_are_rejected(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        vit_jax.sweep(write_experiment(tmp_path, **changes), tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


def test_a_setting_that_follows_the_budget_is_rejected():
    def get_settings(labels):
        return get_tiny_overrides(**FIELDS, base_lr=1 / labels["total_steps"])

    stage = Stage("a", get_settings, [grid({"total_steps": [4, 8]})], budgets="total_steps")
    with pytest.raises(UserError, match=r"also differ in base_lr \(0.25 -> 0.125\)"):
        resolve_planned_trials(expand_trials(Experiment("", [stage]), Path(), {}))


def test_a_large_label_has_a_short_name_unless_the_sweep_stores_another():
    experiment = Experiment("", [Stage("a", axes=[grid({"total_flops": [3e10, 1.25e11]})])])
    stored = {"name": "a/total_flops=30000000000.0", "stage": "a", "labels": {"total_flops": 3e10}}
    new, resumed = (expand_trials(experiment, Path(), {}, x) for x in ([], [stored]))
    assert [trial.name for trial in new] == ["a/total_flops=3e10", "a/total_flops=1.25e11"]
    assert [trial.name for trial in resumed] == [stored["name"], "a/total_flops=1.25e11"]


def test_missing_inputs_are_listed_and_prevent_every_trial(tmp_path, cli, cli_error):
    inputs = {"dataset": str(tmp_path / "photos"), "pretrained": str(tmp_path / "weights")}
    experiment = write_experiment(tmp_path, **inputs)
    plan = cli("sweep", experiment, "--dry-run")
    error = cli_error("sweep", experiment, "--workdir", tmp_path / "sweep")
    for name in inputs.values():
        assert re.search(f"{re.escape(name)} +missing", plan)
        assert name in error
    assert not (tmp_path / "sweep").exists()


def test_a_dry_run_converts_a_throughput_to_device_hours(tmp_path, cli, cli_error):
    command = "sweep", write_experiment(tmp_path), "--dry-run", "--json"
    plan = json.loads(cli(*command, "--throughput=1e6"))
    assert plan["device_hours"] == pytest.approx(plan["flops"] / 1e6 / 3600)
    assert plan["inputs"] == [{"kind": "data", "name": "digits", "state": "available"}]
    assert plan["disk_bytes"] >= 8 * 2 * 12 * plan["trials"][0]["parameters"]
    assert json.loads(cli(*command, "--throughput=measure"))["device_hours"] > 0
    assert "FLOP/s above 0" in cli_error(*command, "--throughput=fast")


@pytest.mark.slow
def test_the_walkthrough_ends_in_a_latex_table(tmp_path, monkeypatch, cli):
    page = (Path(__file__).parents[2] / "docs/walkthrough.md").read_text()
    monkeypatch.chdir(tmp_path)
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.S):
        Path(name).write_text(code)
    for command in re.findall(r"^vit-jax (.*)", page, re.M):
        cli(*command.split())
    table, figure = map(Path, re.findall(r"\{(runs/.*)\}", page))
    assert figure.read_bytes().startswith(b"%PDF")
    rows = dict(re.findall(r"^(\w+) & ([\d.]+) \$\\pm\$ [\d.]+ \\\\$", table.read_text(), re.M))
    assert rows.keys() == {"Softmax", "Gated"}
    assert all(float(accuracy) > 50 for accuracy in rows.values())
    log = next(Path("runs/gated/test").glob("*Gated*/log.txt")).read_text()
    assert "initialized: blocks.*.token_mixer.gate.bias, blocks.*.token_mixer.gate.kernel. " in log
