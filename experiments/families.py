"""A small model of every family, trained at equal compute by one recipe.

    vit-jax sweep families --workdir=DIR --set data=DATASET

`families` selects a subset. At `paper`, published models of about ViT-S/16's cost each get its
compute on ImageNet, by their own recipes. The speed is that of training.
"""

from vit_jax import UserError
from vit_jax.sweeps import Experiment, Plot, Stage, Table, cases, presets

VIT = dict(depth=3, width=64, mlp_width=256, patch_size=8)
PYRAMID = dict(depths=(1, 2), widths=(32, 64), heads=(1, 2), mlp_ratios=(3, 3))
RESNET = dict(units=(1, 1), stem_width=24)
LOCAL = RESNET | dict(heads=4, window=5)
SAN = dict(units=(1, 1, 1), stem_width=32, window=3)
# For each family: its config, its published model, and the reduced sizes.
FAMILIES = {
    "ViT": ("deit", "DeiT-S/16", VIT | dict(heads=2, initial_deviation=None)),
    "Axial-ViT": ("deit", "AxialViT-S/16", VIT | dict(heads=2, depth=2)),
    "Hybrid": ("deit", "R26+ViT-S/32", presets.get_hybrid_settings(1, 64)["model"]),
    "BiT": ("resnet", "BiT-R50x1", RESNET | dict(stem_width=32)),
    "ResNet": ("resnet", "ResNet-50", RESNET),
    "Mixer": ("mixer", "Mixer-S/16", VIT | dict(depth=4, token_mlp_width=32)),
    "gMLP": ("gmlp", "gMLP-S/16", VIT | dict(depth=4, mlp_width=384)),
    "FNet": ("fnet", "FNet-B/16", VIT | dict(depth=4)),
    "Swin": ("swin", "Swin-T", PYRAMID | dict(depths=(2, 2), window=4)),
    "PVT": ("pvt", "PVT-Small", PYRAMID | dict(reductions=(2, 1))),
    "CvT": ("cvt", "CvT-13", PYRAMID),
    "T2T-ViT": ("t2t", "T2T-ViT-14", VIT | dict(heads=2, depth=2, stem_width=16)),
    "CeiT": ("ceit", "CeiT-S", VIT | dict(heads=2, stem_width=16)),
    "DeepViT": ("deepvit", "DeepViT-S", VIT | dict(heads=4, stem_width=16, reattending=2)),
    "Perceiver": (
        "perceiver",
        "Perceiver",
        dict(latents=16, width=64, heads=2, reads=2, depth=1, bands=4, resolution=32),
    ),
    "Non-local": ("resnet", "NL-ResNet-50", RESNET),
    "Criss-cross": ("resnet", "CC-ResNet-50", RESNET),
    "Stand-alone": ("resnet", "SASA-ResNet-50", LOCAL),
    "Local relation": ("resnet", "LR-Net-50", RESNET | dict(window=5)),
    "Augmented": ("resnet", "AA-ResNet-50", RESNET | dict(heads=2, attended_share=0.25)),
    "SAN pairwise": ("resnet", "SAN19-pairwise", SAN),
    "SAN patchwise": ("resnet", "SAN19-patchwise", SAN),
    "Axial ResNet": ("resnet", "AxialResNet-S", RESNET | dict(stem_width=16, heads=4)),
}
COLUMNS = ("eval/top1", "parameters", "flops_per_image", "step", "train/images_per_second")


def get_experiment(scale: str, data: str = "", families: str = "") -> Experiment:
    chosen = presets.parse_list_option(
        families, ["Mixer", "ResNet"] if scale == "smoke" else list(FAMILIES)
    )
    for name in (name for name in chosen if name not in FAMILIES):
        raise UserError(f"There is no family '{name}'. Choose from {', '.join(FAMILIES)}.")
    models = {}
    for name in chosen:
        config, model, sizes = FAMILIES[name]
        published = {"config": config if config == "perceiver" else f"{config}:{model}"}
        models[name] = published if scale == "paper" else {"model": sizes | {"name": model}}
    # DeiT-S/16's 300 epochs, at `paper`.
    budget = {"total_flops": presets.select_by_scale(scale, 1e9, 1.5e12, 1.06e19)}
    if scale == "paper":
        settings = budget | ({"dataset": data} if data else {})
    else:
        settings = presets.get_pretraining_settings(scale, data) | budget
        del settings["total_steps"]
    by_family = dict(stage="train", series="family", points="family")
    views = [
        Table(title="At equal compute", stage="train", rows="family", metrics=COLUMNS),
        Plot(title="By speed", x="train/images_per_second", **by_family),
        Plot(title="By parameters", x="parameters", **by_family),
        Plot(title="By FLOPs", x="flops_per_image", **by_family),
    ]
    return Experiment("Families", [Stage("train", settings, [cases("family", models)])], views)
