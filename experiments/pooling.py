"""Figure 9: the class token against global average pooling, each at several learning rates.

    vit-jax sweep pooling --workdir=DIR --set data=DATASET

At `paper`, `data` replaces JFT.
"""

from vit_jax.sweeps import Experiment, Plot, Stage, cases, grid, presets, seeds

HEADS = {
    "class token": {"model.pool": "token", "model.pre_logits": True},
    "average": {"model.pool": "mean", "model.pre_logits": False},
}


def get_experiment(scale: str, data: str = "") -> Experiment:
    learning_rates = presets.select_by_scale(scale, [3e-3], [1e-3, 3e-3, 1e-2], [3e-4, 8e-4])
    axes = [
        cases("head", HEADS),
        grid({"base_lr": learning_rates}),
        seeds(3 if scale == "small" else 1),
    ]
    metric = presets.get_metric_name(scale)
    return Experiment(
        "Class token against pooling",
        [
            Stage(
                "pretrain",
                presets.get_pretraining_settings(scale, data)
                | presets.get_default_vit_settings(scale),
                axes,
            )
        ],
        [Plot(title="Figure 9", stage="pretrain", x="base_lr", series="head", metric=metric)],
        "the two do equally well, but need different learning rates.",
    )
