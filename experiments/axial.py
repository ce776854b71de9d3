"""Figure 13: Axial-ViT and an axial ResNet against ViT and a ResNet, by compute and by speed.

    vit-jax sweep axial --workdir=DIR --set data=DATASET

At `paper`, `data` replaces JFT. The speed is that of training.
"""

from vit_jax.sweeps import Experiment, Plot, Point, Stage, presets


def get_experiment(scale: str, data: str = "") -> Experiment:
    points = []
    for patch in presets.select_by_scale(scale, [8], [8, 4], [32, 16]):
        if scale == "paper":
            vit_settings, name = presets.get_published_settings(f"ViT-B/{patch}"), f"ViT-B/{patch}"
        else:
            vit_settings = (
                presets.get_vit_settings(1, 16)
                if scale == "smoke"
                else presets.get_vit_settings(3, 64, patch)
            )
            name = f"ViT-Ti/{patch}"
        for prefix in ("", "Axial"):
            labels = {"family": f"{prefix}ViT", "patch": patch}
            points.append(Point(labels, vit_settings | {"model.name": prefix + name}))
    if scale != "smoke":
        resnet = (
            presets.get_published_settings("BiT-R50x1")
            if scale == "paper"
            else presets.get_resnet_settings(1, 1)
        )
        points.append(Point({"family": "BiT", "patch": None}, resnet))
        sizes = {} if scale == "paper" else {"stem_width": 16, "heads": 4}
        axial = {"name": "AxialResNet-L", **sizes}
        points.append(
            Point(
                {"family": "AxialResNet", "patch": None},
                resnet | {f"model.{x}": axial[x] for x in axial},
            )
        )
    plot_options = dict(
        stage="pretrain", series="family", points="patch", metric=presets.get_metric_name(scale)
    )
    views = [
        Plot(title="Figure 13, by compute", x="flops", **plot_options),
        Plot(title="Figure 13, by speed", x="train/images_per_second", **plot_options),
    ]
    return Experiment(
        "Axial attention",
        [Stage("pretrain", presets.get_pretraining_settings(scale, data), [points])],
        views,
        "Axial-ViT is more accurate than ViT at the same size, and costs more. AxialResNet is "
        "accurate for its FLOPs, and slow.",
    )
