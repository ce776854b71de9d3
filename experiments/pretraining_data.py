"""Figure 3 and Table 5: pre-trains on datasets of three sizes, and then fine-tunes.

    vit-jax sweep pretraining_data --workdir=DIR --set data=DATASET --set targets=DATASET,DATASET

At `paper`, `data` replaces JFT, and --set imagenet21k=DATASET names that. At the other scales
the three sets are slices of `data`, and by default the target is a few of its labels.
"""

from vit_jax.sweeps import Experiment, Plot, Point, Stage, cases, presets

DATASETS = ("imagenet", "imagenet21k", "jft")
IMAGENET_TOP1 = {
    "ViT-B/16": (77.91, 83.97, 84.15),
    "ViT-B/32": (73.38, 81.28, 80.73),
    "ViT-L/16": (76.53, 85.15, 87.12),
    "ViT-L/32": (71.16, 80.99, 84.37),
}


def get_experiment(
    scale: str, data: str = "", imagenet21k: str = "imagenet21k", targets: str = ""
) -> Experiment:
    settings = presets.get_pretraining_settings(scale, data)
    if scale == "paper":
        sources = {"imagenet": "imagenet2012", "imagenet21k": imagenet21k, "jft": data or "jft"}
        points = [
            Point(
                {"model": model, "data": x},
                {"config": f"vit_pretrain:{model},{x}", "dataset": source},
            )
            for model in [*IMAGENET_TOP1, "BiT-R50x1", "BiT-R152x2"]
            for x, source in sources.items()
        ]
        axes = [points]
    else:
        models = {
            "ViT": presets.get_default_vit_settings(scale),
            "BiT": presets.get_resnet_settings(1, 1),
        }
        percentages = (10, 80) if scale == "smoke" else (1, 10, 80)
        slices = {f"{x}%": {"pp.train": f"train[{96 - x}%:96%]"} for x in percentages}
        axes = [cases("model", models)[: 1 if scale == "smoke" else 2], cases("data", slices)]
        targets = targets or settings["dataset"]
    pretrain_stage = Stage("pretrain", settings, axes)
    view = Plot(
        title="Figure 3: the mean over the targets",
        stage="test",
        x="data",
        x_label="Pre-training data",
        series="model",
        paper={name: list(zip(DATASETS, row, strict=True)) for name, row in IMAGENET_TOP1.items()},
        paper_metric="ImageNet top-1, %",
    )
    return Experiment(
        "The size of the pre-training set",
        [pretrain_stage, *presets.create_transfer_stages(scale, targets, after=pretrain_stage)],
        [view],
        "from ImageNet alone BiT wins and ViT-L trails ViT-B; from JFT the larger ViTs win.",
    )
