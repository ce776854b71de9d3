"""Figure 4: ViTs and ResNets on slices of one dataset, with the same settings throughout.

    vit-jax sweep data_size --workdir=DIR --set data=DATASET

The checkpoint with the best validation score is kept. At `paper`, `data` replaces JFT.
"""

from vit_jax.sweeps import Experiment, Plot, Stage, cases, presets, seeds

HALVED = {"model.width": 384, "model.mlp_width": 1536, "model.heads": 6}
MODELS = ("ViT-B/32", "ViT-L/32", "ViT-L/16", "BiT-R50x1", "BiT-R152x2")


def get_experiment(scale: str, data: str = "") -> Experiment:
    settings = presets.get_pretraining_settings(scale, data) | {"weights": "best"}
    settings |= presets.select_by_scale(
        scale,
        {"eval_every": 10, "fewshot.shots": (5,)},
        {"eval_every": 200},
        {"total_steps": 518_000},  # Seven epochs of JFT.
    )
    if scale == "paper":
        models = {"ViT-B/32, halved": presets.get_published_settings("ViT-B/32") | HALVED}
        models |= {name: presets.get_published_settings(name) for name in MODELS}
    else:
        models = {
            "ViT": presets.get_default_vit_settings(scale),
            "BiT": presets.get_resnet_settings(1, 1),
        }
    percentages = presets.select_by_scale(scale, (10, 96), (1, 3, 10, 96), (3, 10, 30, 99))
    slices = cases(
        "percent",
        {percentage: {"pp.train": f"train[:{percentage}%]"} for percentage in percentages},
    )
    axes = [cases("model", models), slices, seeds(2 if scale == "small" else 1)]
    metric = presets.get_metric_name(scale)
    return Experiment(
        "Data size",
        [Stage("pretrain", settings, axes)],
        [
            Plot(
                title="Figure 4",
                stage="pretrain",
                x="percent",
                series="model",
                metric=metric,
                x_label="Training images (% of the dataset)",
            )
        ],
        "ResNets lead on 9M images but level off, and ViTs pass them from about 90M.",
    )
