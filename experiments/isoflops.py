"""The best size of ViT for each budget of compute (Hoffmann et al., 2022). It is not in the paper.

vit-jax sweep isoflops --workdir=DIR --set data=DATASET
"""

from vit_jax.sweeps import Experiment, Stage, cases, grid, presets


def get_experiment(scale: str, data: str = "") -> Experiment:
    if scale == "paper":
        names = ("ViT-Ti/16", "ViT-S/16", "ViT-B/16", "ViT-L/16")
        models = {x: presets.get_published_settings("ViT-B/16") | {"model.name": x} for x in names}
    else:
        sizes = [(1, 16), (1, 32), (2, 32), (2, 48), (3, 64)][: 2 if scale == "smoke" else 5]
        models = {
            f"{depth}x{width}": presets.get_vit_settings(depth, width) for depth, width in sizes
        }
    budgets = presets.select_by_scale(scale, [5e8, 1e9], [1e11, 3e11, 1e12], [3e19, 1e20, 3e20])
    axes = [cases("model", models), grid({"total_flops": budgets})]
    # With no views of its own, a report shows the IsoFLOP curves and the frontier.
    return Experiment(
        "Model size and compute",
        [Stage("pretrain", presets.get_pretraining_settings(scale, data), axes)],
    )
