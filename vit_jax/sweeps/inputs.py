"""Lists the weights and data that a sweep reads, and checks them without any download."""

import functools
import glob
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypedDict

from vit_jax.data.dataset_sizes import PLACEHOLDER_DATASETS
from vit_jax.data.sources import registry as data_registry
from vit_jax.errors import UserError
from vit_jax.filesystem import resolve_directory
from vit_jax.formats import loading
from vit_jax.sweeps.trials import ResolvedTrial, get_train_config

type InputState = Literal["available", "download", "missing"]


class SweepInput(TypedDict):
    kind: Literal["data", "weights"]
    name: str
    state: InputState


def list_inputs(resolved_trials: Iterable[ResolvedTrial]) -> list[SweepInput]:
    """Returns each distinct input of the trials, other than another trial's weights."""
    inputs: dict[tuple[str, str], SweepInput] = {}
    for trial in resolved_trials:
        config = get_train_config(trial)
        for name in filter(None, (config.dataset, config.fewshot.dataset)):
            if ("data", name) not in inputs:
                state = _find_data_state(name, config.tfds_data_dir)
                inputs["data", name] = SweepInput(kind="data", name=name, state=state)
        pretrained = None if trial["weights_from"] else config.pretrained
        for name in filter(None, (pretrained, config.distill.teacher)):
            source = loading.resolve_model_source(name, config.pretrained_dir)
            if ("weights", source) not in inputs:
                state = _find_weights_state(source)
                inputs["weights", source] = SweepInput(kind="weights", name=source, state=state)
    return list(inputs.values())


def require_inputs(inputs: Iterable[SweepInput]) -> None:
    """Raises a UserError that names every missing input."""
    if missing := [f"the {x['kind']} {x['name']}" for x in inputs if x["state"] == "missing"]:
        raise UserError(f"No trial was started, because these are missing: {', '.join(missing)}.")


def _find_data_state(name: str, tfds_data_dir: str | None) -> InputState:
    path = Path(name).expanduser()
    if (
        name == "digits"
        or path.exists()
        or glob.glob(data_registry.NUMBER_RANGE.sub("*", str(path)))
    ):
        return "available"
    if name in PLACEHOLDER_DATASETS or not data_registry.TFDS_NAME.fullmatch(name):
        return "missing"
    builder_name = name.partition(":")[0].partition("/")[0]
    root = tfds_data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if name.startswith("vtab/") or "://" in root:
        return "download"
    if (resolve_directory(root) / builder_name).exists():
        return "available"
    return "download" if builder_name in _list_tfds_builders() else "missing"


@functools.cache
def _list_tfds_builders() -> list[str]:
    import tensorflow_datasets as tfds  # Slow to import.

    return tfds.list_builders(with_community_datasets=False)


def _find_weights_state(source: str) -> InputState:
    if "://" in source:
        return "download"
    if Path(source).expanduser().exists():
        return "available"
    if not loading.is_hub_id(source) or Path(source).parent.is_dir():
        return "missing"
    import huggingface_hub

    is_cached = isinstance(huggingface_hub.try_to_load_from_cache(source, "config.json"), str)
    return "available" if is_cached else "download"
