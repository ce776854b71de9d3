import json
import runpy
from pathlib import Path

import pytest
from builders import mark_slow_except

import vit_jax

EXPERIMENTS_DIRECTORY = Path(__file__).parents[2] / "experiments"
NAMES = sorted(file.stem for file in EXPERIMENTS_DIRECTORY.glob("*.py"))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_experiment_runs_at_smoke_and_shows_every_view(name, tmp_path, cli):
    trials = json.loads(cli("sweep", name, "--scale=smoke", "--workdir", tmp_path, "--json"))
    expected = {"finished", "stopped"} if name == "scaling_law" else {"finished"}
    assert {trial["state"] for trial in trials} == expected
    page = (tmp_path / "report.html").read_text()
    assert "No trial has" not in page
    assert page.count("<h2>") > 1


@pytest.mark.parametrize("name", mark_slow_except(["pooling"], sorted({*NAMES} - {"scaling"})))
def test_experiment_plans_at_paper_with_no_data(name):
    plan = vit_jax.plan_sweep(name, scale="paper")
    assert plan["flops"] > 1e18 or name in ("speed", "robustness")
    assert plan["trials"]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_experiment_plans_at_small_within_an_hour_of_two_cores(name):
    assert vit_jax.plan_sweep(name, scale="small")["flops"] < 3600 * 5e10


@pytest.mark.slow
def test_planned_compute_is_within_3_percent_of_table_6():
    trials = vit_jax.plan_sweep("scaling", scale="paper")["trials"]
    planned = {x["labels"]["model"]: x["flops"] for x in trials if x["stage"] == "pretrain"}
    assert len(planned) == 18
    published = [("B/32", 7, 55), ("B/16", 7, 224), ("L/32", 7, 196), ("L/16", 7, 783)]
    for model, epochs, exaflops in [*published, ("L/16", 14, 1567), ("H/14", 14, 4262)]:
        assert planned[f"ViT-{model}, {epochs} epochs"] == pytest.approx(1e18 * exaflops, rel=0.03)


def test_vtab_reference_scores_match_the_published_mean_and_task_names():
    from vit_jax.data.sources import vtab

    tasks = runpy.run_path(str(EXPERIMENTS_DIRECTORY / "vtab.py"))["TASKS"]
    assert tasks.keys() == vtab.TASKS.keys()
    assert sum(tasks.values()) / 19 == pytest.approx(72.72, abs=0.03)
