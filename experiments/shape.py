"""Figure 8: scaling one dimension of a ViT at a time.

    vit-jax sweep shape --workdir=DIR --set data=DATASET

At `paper`, `data` replaces JFT. The paper gives its base model, but not the other sizes.
"""

from vit_jax.sweeps import Experiment, Plot, Point, Stage, presets

DIMENSIONS = ("depth", "width", "mlp_width", "patch_size")


def get_experiment(scale: str, data: str = "") -> Experiment:
    sizes = presets.select_by_scale(scale, (1, 16, 32, 8), (2, 64, 128, 8), (8, 1024, 2048, 32))
    base = dict(zip(DIMENSIONS, sizes, strict=True))
    factors = presets.select_by_scale(scale, [2], [0.5, 2, 4], [0.5, 2, 4])
    varied = ["depth", "patch_size"] if scale == "smoke" else [*DIMENSIONS, "all"]

    def create_point(dimension: str, factor: float) -> Point:
        shape = dict(base)
        for name in DIMENSIONS if dimension == "all" else [dimension]:
            shape[name] = round(shape[name] * (1 / factor if name == "patch_size" else factor))
        shape["heads"] = max(shape["width"] // (64 if scale == "paper" else 32), 1)
        return Point({"scaled": dimension, "factor": factor}, {"model": shape})

    # Smaller patches are too expensive, and patch size 64 does not divide 224 px.
    points = [create_point(x, k) for x in varied for k in (factors if x in DIMENSIONS[:3] else [2])]
    model = (
        presets.get_published_settings("ViT-L/32")
        if scale == "paper"
        else presets.get_vit_settings(1, 16)
    )
    axis = [Point({"scaled": "nothing", "factor": 1}, create_point("all", 1).settings), *points]
    view = Plot(
        title="Figure 8",
        stage="pretrain",
        x="flops",
        series="scaled",
        points="factor",
        metric=presets.get_metric_name(scale),
    )
    return Experiment(
        "Shape scaling",
        [Stage("pretrain", presets.get_pretraining_settings(scale, data) | model, [axis])],
        [view],
        "depth helps most, and width least; smaller patches and scaling everything help reliably.",
    )
