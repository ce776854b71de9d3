"""The joint scaling law, and figures and tables that are fit to print."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from vit_jax.filesystem import write_json
from vit_jax.reports import joint_fit, records, sections, text_tables, views
from vit_jax.reports.content import ReportTable
from vit_jax.reports.fits import FitError

SIZES, EXAMPLES = np.array([*itertools.product([1e8, 4e8, 2e9, 1e10], [2e9, 1e10, 5e10, 2e11])]).T


def compute_chinchilla_loss(parameters, examples):
    """The fit of Hoffmann et al. (2022), equation 10."""
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / examples**0.28


def test_the_joint_fit_recovers_a_published_law_and_its_closed_form_optimum():
    law = joint_fit.fit_joint_law(SIZES, EXAMPLES, compute_chinchilla_loss(SIZES, EXAMPLES))
    actual = [estimate[0] for estimate in law.summarize_coefficients().values()]
    np.testing.assert_allclose(actual, [1.69, 406.4, 0.34, 410.7, 0.28], rtol=1e-3)
    candidates = np.geomspace(1e7, 1e12, 5000)
    expected = (0.34 * 406.4 / (0.28 * 410.7)) ** (1 / 0.62) * (1e21 / 6) ** (0.28 / 0.62)
    assert law.find_optimum(1e21, candidates, 6 * candidates)[0][0] == pytest.approx(expected, 0.01)


@pytest.mark.slow
def test_the_prediction_interval_covers_a_held_out_run():
    rng, covered = np.random.default_rng(0), []
    for _ in range(30):
        losses = compute_chinchilla_loss(SIZES, EXAMPLES) * rng.normal(1, 0.01, len(SIZES))
        law = joint_fit.fit_joint_law(SIZES[:-1], EXAMPLES[:-1], losses[:-1])
        _, low, high = law.predict_run(SIZES[-1], EXAMPLES[-1])
        assert high / low < 1.15
        covered.append(low <= losses[-1] <= high)
    assert np.mean(covered) >= 0.9


def test_the_joint_fit_refuses_too_few_sizes():
    with pytest.raises(FitError, match="There are 8, 2 and 4"):
        joint_fit.fit_joint_law(SIZES[:8], EXAMPLES[:8], np.ones(8))


def build_report(directory, widths, budgets, learning_rates=(1,), sweep_views=(), title=None):
    trials = []
    for width, budget, learning_rate in itertools.product(widths, budgets, learning_rates):
        size, name = 12 * width**2, f"a/{len(trials)}"
        loss = compute_chinchilla_loss(size, examples := round(budget / size / 6))
        # The validation split prefers the lowest learning rate, and the test split the highest.
        results = {"eval/loss": loss / learning_rate, "val/loss": loss * learning_rate}
        results |= {"parameters": size, "flops": budget}
        (directory / name).mkdir(parents=True)
        write_json(directory / name / "result.json", {"order": {"chosen": {}}, "results": results})
        write_json(directory / name / "config.json", {"total_steps": examples, "batch": 1})
        labels = {"model.width": width, "total_flops": budget, "base_lr": learning_rate}
        trials.append({"name": name, "stage": "a", "labels": labels})
    manifest = {"vit_jax_format": 1, "title": "My study", "notes": [], "trials": trials}
    manifest["views"] = [views.serialize_view(view) for view in sweep_views]
    write_json(directory / "sweep.json", manifest)
    return sections.build_report(records.read_study([directory]), title)


@pytest.mark.parametrize(
    ("widths", "budgets", "title"),
    [([64], [3e10, 2e11], None), ([32, 64, 128, 256], [3e10, 1e11, 3e11], "Other")],
)
def test_default_figures_are_legible(tmp_path, widths, budgets, title):
    report = build_report(tmp_path, widths, budgets, title=title)
    figures = {section.title: section.figure for section in report.sections if section.figure}
    assert len(figures) == (3 if len(widths) > 1 else 1)
    assert len(figures["Scaling: a"].axes[0].containers) == len(widths)
    for figure in figures.values():
        figure.draw_without_rendering()
        [axes] = figure.axes
        assert (axes.get_title(), axes.get_xscale()) == (title or "My study", "log")
        assert axes.get_ylabel() == "Validation loss"
        low, high = axes.get_xlim()
        ticks = [x for x in axes.get_xticklabels() if low <= x.get_position()[0] <= high]
        assert len(ticks) >= 2
        boxes = [tick.get_window_extent() for tick in ticks]
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))
        if legend := axes.get_legend():
            assert axes.bbox.x1 <= legend.get_window_extent().x0
            assert legend.get_window_extent().x1 <= figure.bbox.x1


def test_a_view_chooses_on_the_validation_split(tmp_path):
    view = views.Table(title="", stage="a", metric="eval/loss", choosing=("base_lr",))
    [table] = build_report(tmp_path, [64], [3e10], (1, 2), [view]).sections[0].tables
    assert table.rows[0][1] == pytest.approx(compute_chinchilla_loss(49152, round(5e9 / 49152)))


def test_latex_merges_standard_deviations_and_escapes_commands():
    rows = [[r"[a]_\input{x} 5%", 91.349, 0.412], ["b", 80.0, None]]
    table = ReportTable("", ["model.name", "eval/top1, %", "±"], rows)
    assert text_tables.format_latex(table).splitlines() == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Model & Test top-1 accuracy (\%) \\",
        r"\midrule",
        r"{[}a{]}\_\textbackslash{}input\{x\} 5\% & 91.35 $\pm$ 0.41 \\",
        r"b & 80.00 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_percentages_have_equal_decimals():
    table = ReportTable("", ["eval/top1, %"], [[90.0], [72.5]])
    assert text_tables.format_markdown(table).splitlines()[2:] == ["| 90.00 |", "| 72.50 |"]


@given(st.text("a|*_`[]()<>&;#!~\\", min_size=1, max_size=12))
def test_a_markdown_cell_remains_text(text):
    markdown = text_tables.format_markdown(ReportTable("", ["x", "y"], [[text, 1]]))
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(x.type, x.content) for x in cell] for cell in cells[2:]] == [
        [("text", text)],
        [("text", "1")],
    ]
