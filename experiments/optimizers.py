"""Table 7: Adam against SGD for pre-training ResNets.

    vit-jax sweep optimizers --workdir=DIR --set data=DATASET

At `paper`, `data` replaces JFT. The paper's SGD is BiT's, whose stepped decay is a cosine here.
"""

from vit_jax.sweeps import Experiment, Stage, Table, cases, presets, seeds

TABLE_7 = {"R50x1": {"Adam": 89.33, "SGD": 88.79}, "R152x2": {"Adam": 94.01, "SGD": 93.72}}


def get_experiment(scale: str, data: str = "", targets: str = "") -> Experiment:
    if scale == "paper":
        models = {name: presets.get_published_settings(f"BiT-{name}") for name in TABLE_7}
    else:
        models = {
            "2 units": presets.get_resnet_settings(1, 1),
            "4 units": presets.get_resnet_settings(2, 2),
        }
    sgd = {"optimizer": "sgd", "decay_type": "cosine", "weight_decay": 1e-3}
    sgd["base_lr"] = 0.03 * 4096 / 256 if scale == "paper" else 0.1
    axes = [
        cases("model", models)[: 1 if scale == "smoke" else 2],
        cases("optimizer", {"Adam": {}, "SGD": sgd}),
        seeds(3 if scale == "small" else 1),
    ]
    stages = [Stage("pretrain", presets.get_pretraining_settings(scale, data), axes)]
    if scale == "paper":
        stages += presets.create_transfer_stages(scale, targets, after=stages[0])
    view = Table(
        title="Table 7",
        stage="test" if scale == "paper" else "pretrain",
        rows="model",
        columns="optimizer",
        paper=TABLE_7,
        paper_metric="mean top-1 on five datasets",
    )
    return Experiment("Adam against SGD", stages, [view], "Adam is a little better on average.")
