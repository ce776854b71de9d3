"""The settings and stages that the paper's experiments share, at each of their scales."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vit_jax.sweeps import actions
from vit_jax.sweeps.axes import Axis, cases, grid, seeds
from vit_jax.sweeps.experiment import Stage

Settings = dict[str, Any]

TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
_TABLE_4 = ("imagenet2012", "cifar10", "cifar100", "oxford_iiit_pet", "oxford_flowers102")
_UNAUGMENTED = {"pp.random_crop": "none", "pp.flip": False}


def select_by_scale[T](scale: str, smoke: T, small: T, paper: T) -> T:
    return {"smoke": smoke, "small": small, "paper": paper}[scale]


def get_pretraining_settings(scale: str, data: str = "") -> Settings:
    """Returns settings other than the model, whose published config applies at `paper`."""
    if scale == "paper":
        few_shot = {"fewshot.shots": (5,), "fewshot.dataset": "imagenet2012"}
        return {"dataset": data or "jft", "pp.test": "none", "eval_every": 25_000, **few_shot}
    smoke = {"dataset": data or "digits", "pp.crop": 16, "batch": 32, "total_steps": 20}
    small = {"dataset": data or "fashion_mnist", "pp.crop": 32, "batch": 128, "total_steps": 400}
    return (smoke if scale == "smoke" else small) | {
        **_UNAUGMENTED,
        "pp.train": "train[:96%]",
        "pp.val": "train[96%:]",
        "base_lr": 3e-3,
        "decay_type": "linear",
        "weight_decay": 0.1,
    }


def get_metric_name(scale: str) -> str:
    """Returns 5-shot ImageNet accuracy at `paper`, as in its ablations, else test top-1."""
    return "fewshot/5shot" if scale == "paper" else "eval/top1"


def get_published_settings(model: str) -> Settings:
    """Returns the JFT pre-training settings of `model` from Table 3."""
    return {"config": f"vit_pretrain:{model},jft"}


def get_vit_settings(depth: int, width: int, patch: int = 8) -> Settings:
    sizes = {"depth": depth, "width": width, "mlp_width": 4 * width, "heads": max(width // 32, 1)}
    return {"model": {"name": f"ViT-Ti/{patch}", **sizes}}


def get_width_settings(scale: str, width: int) -> Settings:
    """Returns a ViT whose depth and head width are the same at every `width`, as muP requires."""
    depth, head_width = select_by_scale(scale, (1, 16), (2, 16), (12, 64))
    model = get_vit_settings(depth, width, 16 if scale == "paper" else 8)["model"]
    return {"model": model | {"heads": width // head_width}}


def get_resnet_settings(*units: int, width: int = 32) -> Settings:
    return {"model": {"name": "BiT-R50x1", "units": units, "stem_width": width}}


def get_hybrid_settings(depth: int, width: int) -> Settings:
    """Returns a hybrid whose two ResNet units yield as many tokens as 8 px patches."""
    stem = {"name": "R26+ViT-S/32", "units": (1, 1), "stem_width": 32}
    return {"model": get_vit_settings(depth, width)["model"] | stem}


def get_default_vit_settings(scale: str) -> Settings:
    return select_by_scale(
        scale, get_vit_settings(1, 16), get_vit_settings(3, 64), get_published_settings("ViT-B/16")
    )


def parse_list_option(option: str, default: Sequence[str]) -> dict[str, str]:
    """Parses comma-separated paths into a dict keyed by basename, or by path on collisions."""
    values = [value.strip() for value in option.split(",") if value.strip()] or list(default)
    names = [Path(value).name for value in values]
    return dict(zip(names if len(set(names)) == len(names) else values, values, strict=True))


def create_transfer_stages(
    scale: str, targets: str = "", *, after: Stage | None = None, weights: Axis | None = None
) -> list[Stage]:
    """Returns Table 4's stages: tune the learning rate, then train on the full split."""
    axes = [*([weights] if weights else []), cases("target", _get_target_settings(scale, targets))]
    learning_rates = select_by_scale(
        scale, [0.01, 0.1], [0.003, 0.01, 0.03], [0.001, 0.003, 0.01, 0.03, 0.06]
    )

    def is_in_table_4(labels: Mapping[str, Any]) -> bool:
        return labels["base_lr"] != (0.001 if labels["target"] == "imagenet2012" else 0.06)

    def get_tuning_settings(labels: Mapping[str, Any]) -> Settings:
        has_patch_size_14 = re.search(r"H[/_]14", labels.get("model", ""))
        # 14 does not divide 384.
        return {"pp.test": "none"} | ({"pp.crop": 378} if has_patch_size_14 else {})

    axes.append(grid({"base_lr": learning_rates}))
    tune = Stage("tune", get_tuning_settings, axes, after=after, only=is_in_table_4)
    splits = select_by_scale(
        scale, ("train[:200]", "auto"), ("train[:600]", "test[:400]"), ("train", "auto")
    )
    full_size = {"pp.train": splits[0], "pp.val": "none", "pp.test": splits[1]}
    final = Stage("test", full_size, [seeds(select_by_scale(scale, 1, 3, 3))], best_of=tune)
    if scale != "paper":
        return [tune, final]
    return [tune, final, create_real_labels_stage("real", final)]


def create_real_labels_stage(name: str, after: Stage) -> Stage:
    """Returns a stage that evaluates the ImageNet trials of `after` on ReaL (Beyer, 2020)."""
    return Stage(
        name,
        {"dataset": "imagenet2012_real"},
        after=after,
        only=lambda labels: labels["target"] == "imagenet2012",
        action=actions.evaluate,
    )


def get_short_fine_tuning_settings(scale: str) -> Settings:
    """Returns Table 4's settings, shortened for `smoke` or `small`."""
    steps = 10 if scale == "smoke" else 30
    schedule = {"total_steps": steps, "warmup_steps": steps // 5, "batch": 32}
    preprocessing = {"pp.resize": "squash", "pp.crop_fraction": 1, **_UNAUGMENTED}
    return {"optimizer": "sgd", **schedule, **preprocessing}


def _get_target_settings(scale: str, option: str) -> dict[str, Settings]:
    names = parse_list_option(
        option, select_by_scale(scale, ("digits",), ("cifar10", "cifar100"), _TABLE_4)
    )
    if scale == "paper":  # Other data takes CIFAR's schedule.
        schedule_dataset = {name: name if name in _TABLE_4 else "cifar10" for name in names}
        return {x: {"config": f"vit:b16,{schedule_dataset[x]}", "dataset": names[x]} for x in names}
    train, full_size = (160, 200) if scale == "smoke" else (450, 600)
    splits = {"pp.train": f"train[:{train}]", "pp.val": f"train[{train}:{full_size}]"}
    return {
        x: {"dataset": names[x], **splits, **get_short_fine_tuning_settings(scale)} for x in names
    }
