"""Reports display and rank by the metrics that a run's task declares."""

import base64
import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import vit_jax
from vit_jax.data.dataset import Split
from vit_jax.filesystem import read_json, write_json
from vit_jax.reports import records, sections, views
from vit_jax.reports.regression import save_regression_summary

DIRECTIONS = {"rmse": False, "mae": False, "r2": True}


def write_run(directory, metrics, metric_names=None, flops=1e9):
    """Writes a finished run that logs `metrics` for both held-out splits at each of two steps."""
    directory.mkdir(parents=True)
    metadata = {"vit_jax_format": 1, "fingerprint": "", "test_split": "test", "division": None}
    if metric_names:
        metadata |= {"task": "regression", "scores": metric_names, "higher_is_better": DIRECTIONS}
    write_json(directory / "run.json", metadata)
    write_json(directory / "config.json", {"total_steps": 2, "weights": "last"})
    write_json(directory / "cost.json", {"flops": flops})
    record = {f"{prefix}/{name}": x for name, x in metrics.items() for prefix in ("val", "eval")}
    lines = [json.dumps({"step": step, "train/loss": 1 / step} | record) + "\n" for step in (1, 2)]
    (directory / "metrics.jsonl").write_text("".join(lines))
    return directory


def write_regression_sweep(directory, metric_names, sweep_views=()):
    """Costs increase with the trial index. Trial 1 is the best, and trial 2 is the worst."""
    trials = []
    for index, rmse in enumerate([0.5, 0.25, 0.75]):
        metrics = {"loss": float(index), "r2": 1 - rmse, "rmse": rmse}
        workdir = write_run(directory / f"a/{index}", metrics, metric_names, flops=10**index)
        results = records.read_run_results(workdir)
        write_json(workdir / "result.json", {"order": {"chosen": {}}, "results": results})
        trials.append({"name": f"a/{index}", "stage": "a", "labels": {"width": index}})
    manifest = {"vit_jax_format": 1, "title": "Sweep", "notes": [], "trials": trials}
    serialized = [views.serialize_view(view) for view in sweep_views]
    write_json(directory / "sweep.json", manifest | {"views": serialized})
    return directory


def build_sections(*directories):
    return {x.title: x for x in sections.build_report(records.read_study(directories)).sections}


def get_y_labels(section):
    return [axes.get_ylabel() for axes in section.figure.axes]


def create_split(example_count):
    return Split(example_count, lambda index: {"image": np.full((8, 16, 3), index % 256, "u1")})


def test_run_report_shows_task_metrics_in_their_own_units(tmp_path):
    metrics = {"loss": 9.0, "r2": 0.75, "mae": 0.25, "rmse": 0.5}
    report = build_sections(write_run(tmp_path / "run", metrics, ["rmse", "mae", "r2"]))
    assert report["Summary"].tables[0].rows[:6] == [
        [f"{prefix}/{name}", metrics[name]]
        for name in ("rmse", "mae", "r2")
        for prefix in ("eval", "val")
    ]
    assert get_y_labels(report["Curves"]) == ["Training loss", "Validation RMSE"]
    assert list(report["Curves"].figure.axes[1].lines[0].get_ydata()) == [0.5, 0.5]


@pytest.mark.parametrize(
    ("metrics", "first_row", "curve"),
    [
        ({"loss": 2.0, "top1": 0.5}, ["eval/top1, %", 50], "Validation top-1 accuracy (%)"),
        ({"loss": 2.0}, ["eval/loss", 2], "Validation loss"),
    ],
)
def test_run_without_metric_names_shows_top1_or_loss(tmp_path, metrics, first_row, curve):
    report = build_sections(write_run(tmp_path / "run", metrics))
    assert report["Summary"].tables[0].rows[0] == first_row
    assert get_y_labels(report["Curves"]) == ["Training loss", curve]


@pytest.mark.parametrize("metric_names", [["rmse", "r2"], ["r2", "rmse"]])
def test_sweep_is_ranked_by_the_direction_of_the_primary_metric(tmp_path, metric_names):
    report = build_sections(write_regression_sweep(tmp_path, metric_names))
    assert get_y_labels(report["Scaling: a"]) == [
        {"rmse": "Test RMSE", "r2": "Test R²"}[metric_names[0]]
    ]
    assert report["Scaling: a"].notes[0] == "Pareto frontier (circled): a/0; a/1."
    assert report["Trials"].tables[0].columns[3] == f"eval/{metric_names[0]}"
    (ranking,) = report["Ranking: a"].tables
    assert ranking.columns[-1] == f"val/{metric_names[0]}"
    assert [row[1] for row in ranking.rows] == ["a/1", "a/0", "a/2"]


def test_view_defaults_to_the_primary_metric(tmp_path):
    view = views.Table(title="Widths", stage="a", rows="width")
    (table,) = build_sections(write_regression_sweep(tmp_path, ["rmse"], [view]))["Widths"].tables
    assert table.columns == ["width", "eval/rmse"]
    assert table.rows == [[0, 0.5], [1, 0.25], [2, 0.75]]


def test_comparison_of_different_tasks_has_a_curve_for_each(tmp_path):
    regressor = write_run(tmp_path / "regressor", {"rmse": 0.5}, ["rmse"])
    classifier = write_run(tmp_path / "classifier", {"top1": 0.5})
    curves = build_sections(regressor, classifier)["Curves"]
    assert get_y_labels(curves) == [
        "Training loss",
        "Validation RMSE",
        "Validation top-1 accuracy (%)",
    ]


def test_regression_summary_subsamples_points_and_standardizes_errors(tmp_path):
    expected = np.arange(5000)[:, None] * np.array([1, 1e-3, 0])
    predicted = expected.copy()
    predicted[10, 0] += 100
    predicted[20, 1] += 1  # A smaller absolute error, but 10 times the standardized error.
    predicted[30, 2] = np.nan
    save_regression_summary(tmp_path, "test", create_split(5000), "abc", expected, predicted, True)
    summary = read_json(tmp_path / "regression.json")
    assert len(summary["expected"]) == len(summary["predicted"]) == 2000
    assert (summary["expected"][0][0], summary["expected"][-1][0]) == (0, 4999)
    assert len(summary["worst"]) == 12
    assert [example["expected"][0] for example in summary["worst"][:3]] == [30, 20, 10]
    thumbnail = Image.open(io.BytesIO(base64.b64decode(summary["worst"][0]["image"])))
    assert (thumbnail.size, thumbnail.getpixel((0, 0))) == ((16, 8), (30, 30, 30))


def test_regression_summary_accepts_multispectral_images(tmp_path):
    pixels, values = np.zeros((8, 8, 10), np.uint8), np.zeros((2, 1))
    np.save(tmp_path / "image.npy", pixels)
    split = Split(2, lambda index: {"image": [pixels, str(tmp_path / "image.npy")][index]})
    save_regression_summary(tmp_path, "test", split, ["a"], values, values, True)
    worst = read_json(tmp_path / "regression.json")["worst"]
    assert [bool(example["image"]) for example in worst] == [True, False]


@pytest.mark.parametrize(("target_count", "panel_count"), [(1, 1), (13, 12)])
def test_regression_report_plots_at_most_twelve_targets(tmp_path, target_count, panel_count):
    workdir = write_run(tmp_path / "run", {"rmse": 0.5}, ["rmse"])
    names = [f"<b>$\\x{index}$" for index in range(target_count)]
    expected = np.random.default_rng(0).normal(size=(5, target_count))
    save_regression_summary(workdir, "test", create_split(5), names, expected, expected + 1, True)
    report = build_sections(workdir)
    panels = report["Predicted against actual"].figure.axes
    assert len(panels) == panel_count
    x, y = panels[-1].lines[0].get_data()
    np.testing.assert_allclose([x, y - 1], [expected[:, panel_count - 1]] * 2)
    assert len(report["Largest errors"].images) == 5
    assert "<b>" not in vit_jax.report(workdir).read_text()
    assert (workdir / "report/predicted-against-actual.png").exists()


def test_regression_module_does_not_import_matplotlib():
    code = "import sys, vit_jax.reports.regression; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
