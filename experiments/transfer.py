"""Tables 2 and 5: fine-tunes pretrained weights on several datasets.

    vit-jax sweep transfer --workdir=DIR --set weights=MODEL,MODEL --set targets=DATASET,DATASET

By default it takes the released ImageNet-21k weights or, at `small`, AugReg's Ti/16 at 128 px.
"""

from vit_jax.sweeps import Experiment, Stage, Table, cases, presets, seeds

RELEASED = ("ViT-B_16", "ViT-B_32", "ViT-L_16", "ViT-L_32", "ViT-H_14")

TABLE_5 = {
    target: dict(zip(RELEASED, row, strict=True))
    for target, row in {
        "imagenet2012": (83.97, 81.28, 85.15, 80.99, 85.13),
        "ReaL": (88.35, 86.63, 88.40, 85.65, 88.70),
        "cifar10": (98.95, 98.79, 99.16, 99.13, 99.27),
        "cifar100": (91.67, 91.97, 93.44, 93.04, 93.82),
        "oxford_iiit_pet": (94.43, 93.02, 94.73, 93.09, 94.82),
        "oxford_flowers102": (99.38, 99.11, 99.61, 99.19, 99.51),
    }.items()
}
TABLE_2 = {
    "L/16, ImageNet-21k": {"ImageNet": 85.30, "ReaL": 88.62},
    "L/16, JFT": {"ImageNet": 87.76, "ReaL": 90.54},
    "H/14, JFT": {"ImageNet": 88.55, "ReaL": 90.72},
}


def get_experiment(scale: str, weights: str = "", targets: str = "") -> Experiment:
    if scale == "smoke" and not weights:
        model = cases("model", {"digits": presets.get_default_vit_settings(scale)})
        pretrain_stage = Stage("pretrain", presets.get_pretraining_settings(scale), [model])
        stages = [
            pretrain_stage,
            *presets.create_transfer_stages(scale, targets, after=pretrain_stage),
        ]
    else:
        sources = presets.parse_list_option(
            weights, RELEASED if scale == "paper" else [presets.TINY]
        )
        size = {} if scale == "paper" else {"pp.crop": 128}
        models = {name: {"pretrained": source, **size} for name, source in sources.items()}
        stages = presets.create_transfer_stages(scale, targets, weights=cases("model", models))
    published = dict(paper=TABLE_5, paper_metric="top-1 from ImageNet-21k, at 384 px")
    views = [
        Table(title="Table 5", stage="test", rows="target", columns="model", **published),
        Table(title="Rates", stage="tune", rows="target", columns="base_lr", metric="val/top1"),
    ]
    if scale == "paper":
        large = [
            create_high_resolution_stage(stages[0], *x) for x in (("L_16", 512), ("H_14", 518))
        ]
        stages += [*large, *(presets.create_real_labels_stage(f"{x.name}_real", x) for x in large)]
        published = dict(paper=TABLE_2, paper_metric="top-1 with Polyak averaging")
        views += [Table(title=x.name, stage=x.name, rows="model", **published) for x in stages[2:]]
    return Experiment("Transfer", stages, views)


def create_high_resolution_stage(tune: Stage, model: str, size: int) -> Stage:
    settings = {"pp.crop": size, "pp.train": "train", "pp.val": "none", "pp.test": "auto"}
    return Stage(
        f"table_2_{model}",
        settings | {"average_decay": 0.9999, "weights": "average"},
        [seeds(3)],
        best_of=tune,
        only=lambda labels: labels["target"] == "imagenet2012" and model in labels["model"],
    )
