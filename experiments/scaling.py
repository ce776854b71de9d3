"""Figure 5 and Table 6: accuracy against pre-training compute, for ViTs, ResNets and hybrids.

    vit-jax sweep scaling --workdir=DIR --set data=DATASET

At `paper`, `data` replaces JFT, and each model is then fine-tuned on `targets`. The smaller
scales tune each model's learning rate, and test on the data that they trained on.
"""

from collections.abc import Iterator

from vit_jax.sweeps import Experiment, Plot, Point, Stage, Table, grid, presets, seeds

# The model, its epochs, its exaFLOPs, its ImageNet top-1, and its mean over five datasets.
TABLE_6 = {
    "ViT": [
        ("ViT-B/32", 7, 55, 80.73, 92.50),
        ("ViT-B/16", 7, 224, 84.15, 94.08),
        ("ViT-L/32", 7, 196, 84.37, 94.27),
        ("ViT-L/16", 7, 783, 86.30, 95.12),
        ("ViT-L/16", 14, 1567, 87.12, 95.44),
        ("ViT-H/14", 14, 4262, 88.08, 95.82),
    ],
    "BiT": [
        ("BiT-R50x1", 7, 50, 77.54, 89.33),
        ("BiT-R50x2", 7, 199, 82.12, 92.01),
        ("BiT-R101x1", 7, 96, 80.67, 91.67),
        ("BiT-R152x1", 7, 141, 81.88, 92.41),
        ("BiT-R152x2", 7, 563, 84.97, 94.01),
        ("BiT-R152x2", 14, 1126, 85.56, 94.24),
        ("BiT-R200x3", 14, 3306, 87.22, 95.09),
    ],
    "Hybrid": [
        ("R50+ViT-B/32", 7, 106, 84.90, 94.27),
        ("R50+ViT-B/16", 7, 274, 85.58, 94.68),
        ("R50+ViT-L/32", 7, 246, 85.68, 94.85),
        ("R50+ViT-L/16", 7, 859, 86.60, 95.17),
        ("R50+ViT-L/16", 14, 1668, 87.12, 95.36),
    ],
}
# Each model's sizes, and its steps. Both grow, as in the paper.
SMALL = {
    "ViT": [((2, 32), 150), ((2, 32), 400), ((3, 64), 250), ((3, 64), 700), ((4, 96), 500)],
    "BiT": [((1,), 150), ((1, 1), 200), ((1, 1), 500), ((2, 2), 500)],
    "Hybrid": [((1, 32), 120), ((1, 32), 350), ((2, 64), 500)],
}
SMOKE = {"ViT": [((1, 16), 10), ((1, 16), 30)], "BiT": [((1,), 10)], "Hybrid": [((1, 16), 10)]}
BUILD = {
    "ViT": presets.get_vit_settings,
    "BiT": presets.get_resnet_settings,
    "Hybrid": presets.get_hybrid_settings,
}


def get_experiment(scale: str, data: str = "", targets: str = "") -> Experiment:
    settings, models = (
        presets.get_pretraining_settings(scale, data),
        [*generate_model_points(scale)],
    )
    if scale == "paper":
        pretrain = Stage("pretrain", settings, [models])
        stages = [pretrain, *presets.create_transfer_stages(scale, targets, after=pretrain)]
    else:
        learning_rates = grid({"base_lr": [3e-3] if scale == "smoke" else [1e-3, 3e-3, 1e-2]})
        tune = Stage("tune", settings | {"pp.test": "none"}, [models, learning_rates])
        seed_axis = seeds(1 if scale == "smoke" else 3)
        stages = [tune, Stage("test", {"pp.test": "auto"}, [seed_axis], best_of=tune)]
    cost = "pretrain_flops" if scale == "paper" else "flops"
    rows = [row for family in TABLE_6.values() for row in family]
    views = [
        Plot(
            title="Figure 5",
            stage="test",
            x=cost,
            series="family",
            points="model",
            fit=True,
            paper={x: [(1e18 * row[2], row[4]) for row in TABLE_6[x]] for x in TABLE_6},
            paper_metric="Mean top-1 on five datasets, %",
        ),
        Table(
            title="Table 6",
            stage="test",
            rows="model",
            columns="target" if scale == "paper" else None,
            paper={f"{x[0]}, {x[1]} epochs": {"exaFLOPs": x[2], "ImageNet": x[3]} for x in rows},
            paper_metric="top-1 from JFT",
        ),
    ]
    finding = (
        "ViTs need 2 to 4 times less compute than ResNets; hybrids help only at small budgets."
    )
    return Experiment("Scaling study", stages, views, finding)


def generate_model_points(scale: str) -> Iterator[Point]:
    if scale == "paper":
        for family, rows in TABLE_6.items():
            for name, epochs, *_ in rows:
                # The paper gives no rate for R200x3.
                settings = presets.get_published_settings("BiT-R152x2" if "R200" in name else name)
                labels = {"family": family, "model": f"{name}, {epochs} epochs"}
                yield Point(labels, settings | {"model.name": name, "total_epochs": epochs})
        return
    for family, rows in (SMALL if scale == "small" else SMOKE).items():
        for sizes, steps in rows:
            name = f"{family} {'x'.join(map(str, sizes))}, {steps} steps"
            yield Point(
                {"family": family, "model": name}, BUILD[family](*sizes) | {"total_steps": steps}
            )
