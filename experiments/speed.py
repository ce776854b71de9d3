"""Figure 12: the speed of inference, and the largest batch that fits, against the image size.

    vit-jax sweep speed --workdir=DIR

It needs no data. Leave --parallel unset on a CPU, where trials would slow each other.
"""

from vit_jax.sweeps import Experiment, Plot, Point, Stage, actions, presets

PAPER = "BiT-R50x1 BiT-R50x2 BiT-R152x4 ViT-B/32 ViT-B/16 ViT-L/32 ViT-L/16 ViT-H/14".split()


def get_experiment(scale: str) -> Experiment:
    models = presets.select_by_scale(
        scale, ["ViT-Ti/16"], ["BiT-R50x1", "ViT-B/32", "ViT-B/16"], PAPER
    )
    sizes = presets.select_by_scale(scale, [32, 64], [64, 128, 224, 384], [64, 128, 224, 384, 512])

    def create_point(model: str, size: int) -> Point:
        patch = int(model.partition("/")[2] or 1)
        fields = {"model.name": model, "pp.crop": round(size / patch) * patch}
        return Point({"model": model, "size": size}, fields)

    settings = presets.select_by_scale(
        scale, {"batch": 2, "model.depth": 1}, {"batch": 16}, {"batch": 1024}
    )
    axis = [create_point(model, size) for model in models for size in sizes]
    views = [
        Plot(
            title=title,
            stage="speed",
            x="size",
            series="model",
            metric=metric,
            log_y=True,
            x_label="Image size (px)",
        )
        for title, metric in {"Speed": "images_per_second", "Memory": "largest_batch"}.items()
    ]
    return Experiment(
        "Speed and memory",
        [Stage("speed", settings, [axis], action=actions.measure_speed)],
        views,
        "on a TPUv3, ViTs run about as fast as comparable ResNets, and fit larger batches.",
    )
