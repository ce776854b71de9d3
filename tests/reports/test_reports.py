import csv
import json
import shutil
import statistics

import pytest
from builders import create_tiny_config, start_chromium, write_images

import vit_jax
from vit_jax.filesystem import write_json
from vit_jax.reports import records, sections, views

SPECIAL_NAMES = ["<script>document.title=1", "=1+1", "$\\x$"]


@pytest.fixture(scope="module")
def untrained_run(tmp_path_factory):
    """An untrained run whose class names contain HTML, formula and mathtext syntax."""
    root = tmp_path_factory.mktemp("untrained")
    counts = {f"{split}/{name}": 4 for split in ("train", "test") for name in SPECIAL_NAMES}
    data = write_images(root / "data", counts)
    vit_jax.train(create_tiny_config(dataset=data, base_lr=0, report=True), root / "run")
    return root / "run"


def write_sweep(directory, rows, sweep_views=()):
    """Each row is a trial's (labels, results). `results` is None for an unfinished trial."""
    trials = [{"name": f"a/{i}", "stage": "a", "labels": x} for i, (x, _) in enumerate(rows)]
    for trial, (_, results) in zip(trials, rows, strict=True):
        (directory / trial["name"]).mkdir(parents=True)
        if results:
            write_json(
                directory / trial["name"] / "result.json",
                {"order": {"chosen": {}}, "results": results},
            )
    manifest = {"vit_jax_format": 1, "title": SPECIAL_NAMES[0], "notes": [], "trials": trials}
    write_json(
        directory / "sweep.json",
        manifest | {"views": [views.serialize_view(x) for x in sweep_views]},
    )
    return directory


def build_first_section(directory):
    return sections.build_report(records.read_study([directory])).sections[0]


def read_csv_cells(file):
    with file.open(newline="") as lines:
        return [cell for row in csv.reader(lines) for cell in row]


def test_training_writes_a_report_whose_error_counts_match_top1(untrained_run):
    assert "Highest-loss misclassifications" in (untrained_run / "report.html").read_text()
    summary = json.loads((untrained_run / "mistakes.json").read_text())
    top1 = records.read_run_results(untrained_run)["eval/top1"]
    assert 1 - sum(summary["errors"]) / sum(summary["counts"]) == pytest.approx(top1)
    assert sum(count for *_, count in summary["confusions"]) == sum(summary["errors"]) == 8
    for image in summary["worst"]:
        assert image["name"].split("/")[-2] == summary["classes"][image["label"]]


def test_export_escapes_formulas_and_refuses_an_existing_directory(
    untrained_run, digits_run, tmp_path, cli, cli_error
):
    cli("report", untrained_run, "--out", tmp_path / "one", "--figures=pdf")
    assert {"'=1+1", SPECIAL_NAMES[0]} <= set(
        read_csv_cells(tmp_path / "one/report/classes-accuracy-by-class.csv")
    )
    assert (tmp_path / "one/report/classes.pdf").read_bytes().startswith(b"%PDF")
    assert "already exists" in cli_error("report", untrained_run, "--out", tmp_path / "one")
    assert "not a run or sweep directory" in cli_error("report", tmp_path)
    cli("report", untrained_run, digits_run, "--out", tmp_path / "two")
    assert {"base_lr", "total_steps"} <= set(read_csv_cells(tmp_path / "two/report/trials.csv"))


def test_table_separates_published_results_and_omits_incomplete_seeds(tmp_path):
    scores = {
        (0, "x"): 0.5,
        (0, "y"): 0.7,
        (1, "x"): 0.6,
        (1, "y"): 0.8,
        (2, "x"): 0.1,
        (2, "y"): 0,
    }
    rows = [
        ({"model": "m", "seed": s, "task": t}, x and {"eval/top1": x})
        for (s, t), x in scores.items()
    ]
    view = views.Table(title="T", stage="a", rows="model", paper={"m": {"top-1": 88}})
    measured, published = build_first_section(write_sweep(tmp_path, rows, [view])).tables
    assert measured.rows == [["m", pytest.approx(65), pytest.approx(50**0.5)]]
    assert published.rows == [["m", 88]]


def test_point_labels_do_not_overlap(tmp_path):
    rows = [  # Pairs of coincident points.
        ({"family": f"Family {i}"}, {"speed": 500 * 1.3 ** (i // 2), "eval/top1": i // 2 / 20})
        for i in range(22)
    ]
    view = views.Plot(title="T", stage="a", x="speed", series="family", points="family")
    figure = build_first_section(write_sweep(tmp_path, rows, [view])).figure
    figure.draw_without_rendering()
    (axes,) = figure.axes
    boxes = [text.get_window_extent() for text in axes.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 22
    assert {"500", "1,000", "2,000", "5,000"} <= {x.get_text() for x in axes.get_xticklabels()}


def test_run_throughput_is_the_median(digits_run):
    lines = (digits_run / "metrics.jsonl").read_text().splitlines()
    throughputs = [json.loads(line)["train/images_per_second"] for line in lines]
    assert len(throughputs) > 2
    assert records.read_run_results(digits_run)["train/images_per_second"] == statistics.median(
        throughputs
    )


def test_budget_sweep_gets_isoflop_curves_and_a_power_law(tmp_path):
    def compute_loss(flops, size):  # The optimal size scales as sqrt(flops).
        return 1 + 30 * size**-0.3 + 30 * (flops / size / 1e4) ** -0.3

    rows = [
        (
            {"total_flops": flops, "size": size},
            {"flops": flops, "parameters": size, "eval/loss": compute_loss(flops, size)},
        )
        for flops in (1e14, 1e15, 1e16, 1e17, 1e18)
        for size in (round((flops / 1e4) ** 0.5 * 3**power) for power in (-2, -1, 0, 1, 2))
    ]
    curves, law = sections.build_report(
        records.read_study([write_sweep(tmp_path / "all", rows)])
    ).sections[:2]
    assert "power of 0.50" in curves.notes[0]
    assert "exponent 0.15" in law.notes[1]
    few = sections.build_report(
        records.read_study([write_sweep(tmp_path / "few", rows[:10])])
    ).sections[1]
    assert "No fit. A power law needs 5" in few.notes[1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and its driver")
def test_pages_render_and_sort_in_a_browser_without_network_requests(untrained_run, tmp_path):
    rows = [
        ({"name": x}, {"eval/top1": y}) for x, y in zip(SPECIAL_NAMES, (0.1, 0.09, 1), strict=True)
    ]
    sweep = vit_jax.report(write_sweep(tmp_path, rows))
    assert "'=1+1" in read_csv_cells(tmp_path / "report/trials.csv")
    with start_chromium() as browser:
        for page, title, image_count in (
            (untrained_run / "report.html", "run", 10),
            (sweep, SPECIAL_NAMES[0], 0),
        ):
            browser.get(page.as_uri())
            assert browser.title == title
            assert set(SPECIAL_NAMES) <= {
                cell.text for cell in browser.find_elements("css selector", "td")
            }
            widths = browser.execute_script("return [...document.images].map(x => x.naturalWidth)")
            assert len(widths) == image_count
            assert all(widths)
            assert browser.execute_script("return document.scripts.length") == 1
            assert not browser.execute_script("return performance.getEntriesByType('resource')")
            assert not browser.get_log("browser")
        for expected in (["9", "10", "100"], ["100", "10", "9"]):
            browser.find_element("xpath", "//th[starts-with(., 'eval/top1')]").click()
            assert [
                x.text for x in browser.find_elements("css selector", "[data-number]")
            ] == expected


def create_budget_rows(budgets, label):
    """Three widths per budget. Step rounding gives the lower-accuracy widths fewer FLOPs."""
    return [
        (
            {label: budget, "width": width},
            {"flops": budget * (0.98 + 0.01 * width), "eval/top1": 0.5 + rank / 10 + width / 50},
        )
        for rank, budget in enumerate(budgets)
        for width in range(3)
    ]


@pytest.mark.parametrize("label", ["total_flops", "budget"])
def test_frontier_has_one_point_per_budget_and_three_points_are_not_fitted(tmp_path, label):
    view = views.Plot(title="T", stage="a", x="flops", points="trial", fit=True)
    rows = create_budget_rows([1e9, 3e9, 1e10], label)
    section = build_first_section(write_sweep(tmp_path, rows, [view]))
    assert section.notes == [
        "Pareto frontier (circled): a/2; a/5; a/8.",
        "No fit. A power law needs 5 different costs, and there are 3.",
    ]
    low, high = section.figure.axes[0].get_ylim()
    assert 45 < low < high < 80


@pytest.mark.parametrize(
    ("higher_is_better", "expected"),
    [
        (True, "(circled): a/0; a/1."),
        (False, "(circled): a/0; a/2."),
        (None, "eval/iou is unknown"),
    ],
)
def test_frontier_follows_the_metric_direction(tmp_path, higher_is_better, expected):
    rows = [({}, {"flops": 10**index, "eval/iou": x}) for index, x in enumerate([0.5, 0.7, 0.3])]
    options = dict(metric="eval/iou", higher_is_better=higher_is_better, fit=True)
    view = views.Plot(title="T", stage="a", x="flops", points="trial", **options)
    assert expected in build_first_section(write_sweep(tmp_path, rows, [view])).notes[0]
