"""Readable names of metrics and config fields, for the axes and legends of figures."""

from vit_jax.reports.content import is_accuracy

_SPLIT_NAMES = {"train": "Training", "val": "Validation", "eval": "Test"}
_METRIC_NAMES = {
    "top1": "top-1 accuracy",
    "top5": "top-5 accuracy",
    "balanced": "balanced accuracy",
    "map": "mAP",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}
_FIELD_NAMES = {
    "base_lr": "Learning rate",
    "batch": "Batch size",
    "flops": "Training FLOPs",
    "total_flops": "Compute budget (FLOPs)",
    "total_steps": "Training steps",
    "total_epochs": "Training epochs",
    "pretrain_flops": "Pre-training FLOPs",
    "flops_per_image": "Forward FLOPs per image",
    "pp.crop": "Image size (px)",
    "model.mlp_width": "MLP width",
    "model.name": "Model",
}


def format_axis_label(name: str) -> str:
    """Returns "Test top-1 accuracy (%)" for "eval/top1", and "Width" for "model.width"."""
    prefix, _, metric = name.rpartition("/")
    if name in _FIELD_NAMES:
        return _FIELD_NAMES[name]
    if prefix == "fewshot":
        return ("k-NN" if metric == "knn" else metric.replace("shot", "-shot")) + " accuracy (%)"
    words = _METRIC_NAMES.get(metric) or metric.removeprefix("model.").replace("_", " ")
    text = f"{_SPLIT_NAMES.get(prefix, prefix)} {words}".strip()
    return text[:1].upper() + text[1:] + " (%)" * is_accuracy(name)


def format_count(count: float) -> str:
    """Returns "86.6M" for 86,567,656."""
    count = float(f"{count:.3g}")
    scale, suffix = next(
        x for x in ((1e9, "B"), (1e6, "M"), (1e3, "k"), (1, "")) if count >= x[0] or x[0] == 1
    )
    return f"{count / scale:g}{suffix}"


def format_column_heading(heading: str) -> str:
    """Returns the axis label of a known metric or field, and any other heading unchanged."""
    name = heading.removesuffix(", %")
    is_known = name in _FIELD_NAMES or name.startswith(("model.", "fewshot/"))
    return (
        format_axis_label(name) if is_known or name.partition("/")[0] in _SPLIT_NAMES else heading
    )
