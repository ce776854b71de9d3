"""Table 8: kinds of position embedding, and where they are added.

    vit-jax sweep positions --workdir=DIR --set data=DATASET

At `paper`, `data` replaces JFT.
"""

from vit_jax.sweeps import Experiment, Stage, Table, grid, presets, seeds

TABLE_8 = {
    "none": {"once": 61.382},
    "learned": {"once": 64.206, "each": 63.964, "shared": 64.292},
    "learned-2d": {"once": 64.001, "each": 64.046, "shared": 64.022},
    "relative": {"once": 64.032},
}
KIND, ADDED = "model.positions", "model.positions_added"


def get_experiment(scale: str, data: str = "") -> Experiment:
    insertion_modes = ["once"] if scale == "smoke" else ["once", "each", "shared"]
    kinds = ["none", "learned"] if scale == "smoke" else TABLE_8
    stage = Stage(
        "pretrain",
        presets.get_pretraining_settings(scale, data) | presets.get_default_vit_settings(scale),
        [grid({KIND: kinds, ADDED: insertion_modes}), seeds(3 if scale == "small" else 1)],
        only=lambda labels: labels[ADDED] in TABLE_8[labels[KIND]],
    )
    view = Table(
        title="Table 8",
        stage="pretrain",
        rows=KIND,
        columns=ADDED,
        metric=presets.get_metric_name(scale),
        paper=TABLE_8,
        paper_metric="ImageNet 5-shot of B/16, %",
    )
    finding = "having positions matters, and their kind hardly does."
    return Experiment("Position embeddings", [stage], [view], finding)
