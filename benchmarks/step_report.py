"""The tables and the chart of `benchmarks.step`."""

import statistics
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

Measurements = dict[str, float]
Results = dict[str, dict[str, Measurements]]  # By workload, then by case.

_REFERENCE_MODES = {
    "timm": ("timm", "timm, compiled"),
    "OpenVINO": ("OpenVINO", "OpenVINO, streams"),
}
_THROUGHPUT_COLUMNS = ("vit-jax", "--fast", "timm", "OpenVINO", "ONNX Runtime", "ceiling")
_RATIOS = [
    (candidate, reference) for candidate in ("vit-jax", "--fast") for reference in _REFERENCE_MODES
]
_COLORS = {"vit-jax": "#1f6fb2", "--fast": "#8ec1ea", "OpenVINO": "#999", "ONNX Runtime": "#ccc"}


def print_tables(results: Results) -> None:
    """Prints Markdown tables. Each reference library is represented by its fastest mode."""
    for workload, by_case in results.items():
        throughputs = {
            case: _select_fastest_modes(measurements) for case, measurements in by_case.items()
        }
        first_case = next(iter(throughputs.values()))
        ratios = {
            f"{candidate} / {reference}": [
                x[candidate] / x[reference] for x in throughputs.values()
            ]
            for candidate, reference in _RATIOS
            if candidate in first_case and reference in first_case
        }
        columns = {name: [f"{x[name]:,.1f}" for x in throughputs.values()] for name in first_case}
        for name, values in ratios.items():
            columns[name] = [f"{x:.2f}" for x in (*values, statistics.geometric_mean(values))]
        if workload == "training":
            columns["First step, s"] = [_format_pair(x, "seconds", 1, 0) for x in by_case.values()]
            columns["Peak, GiB"] = [_format_pair(x, "bytes", 2**30, 1) for x in by_case.values()]
        print(f"\n| {workload.capitalize()} |", *(f"{name} |" for name in columns))
        print("|---" * (len(columns) + 1) + "|")
        for row, case in enumerate([*throughputs, "Geometric mean"]):
            print(f"| {case} |", *(f"{[*cells, ''][row]} |" for cells in columns.values()))


def save_chart(results: Results, device: str, file: Path) -> None:
    """Writes a bar chart of throughput relative to timm to `file`."""
    figure = Figure((11, 5), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (workload, by_case) in zip(panels, results.items(), strict=True):
        throughputs = [_select_fastest_modes(measurements) for measurements in by_case.values()]
        names = [name for name in _COLORS if name in throughputs[0]]
        for index, name in enumerate(names):
            bar_positions = np.arange(len(throughputs)) + 0.8 * ((index + 0.5) / len(names) - 0.5)
            ratios = [x[name] / x["timm"] for x in throughputs]
            axes.barh(bar_positions, ratios, 0.8 / len(names), label=name, color=_COLORS[name])
        axes.axvline(1, color="black", linewidth=1)
        axes.set_yticks(range(len(throughputs)), list(by_case))
        axes.set(
            title=f"{workload.capitalize()} on {device}",
            xlabel="Throughput relative to timm's fastest mode",
        )
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(file, dpi=100)


def _select_fastest_modes(measurements: Measurements) -> Measurements:
    return {
        name: max(measurements.get(mode, 0) for mode in _REFERENCE_MODES.get(name, [name]))
        for name in _THROUGHPUT_COLUMNS
        if name in measurements
    }


def _format_pair(measurements: Measurements, metric: str, unit: int, decimal_count: int) -> str:
    return " / ".join(
        f"{measurements[f'{x} {metric}'] / unit:.{decimal_count}f}" for x in ("vit-jax", "timm")
    )
