"""Learning rate transfer across width under muP (Yang et al., 2022), and its coordinate check.

    vit-jax sweep mup --workdir=DIR --set data=DATASET

It is not in the ViT paper. Add --config.optimizer=muon to run it with Muon.
"""

from vit_jax.sweeps import Experiment, Plot, Stage, actions, cases, grid, presets

PARAMETRIZATIONS = ("standard", "muP")


def get_experiment(scale: str, data: str = "") -> Experiment:
    widths = presets.select_by_scale(scale, [16, 32], [32, 64, 128, 256], [192, 384, 768, 1536])
    exponents = presets.select_by_scale(scale, [2, 3], range(-1, 6), range(-3, 4))
    length = presets.select_by_scale(scale, (32, 10), (64, 300), (4096, 50_000))
    settings = presets.get_pretraining_settings(scale, data) | {"pp.test": "none"}
    settings |= {"batch": length[0], "total_steps": length[1], "weight_decay": 0}
    width_axis = cases("width", {x: presets.get_width_settings(scale, x) for x in widths})
    learning_rates = grid({"base_lr": [1e-3 * 2**exponent for exponent in exponents]})
    stages, views = [], []
    for name, base_width in zip(PARAMETRIZATIONS, (None, widths[0]), strict=True):
        fields = settings | {"mup_base_width": base_width}
        stages.append(Stage(name, fields, [width_axis, learning_rates]))
        title = f"Learning rate transfer: {name}"
        views.append(Plot(title=title, stage=name, x="base_lr", series="width", metric="val/loss"))

    short_run = {"total_steps": 4, "warmup_steps": 0, "decay_type": "constant", "pp.val": "none"}
    short_run |= {"base_lr": 4e-3, "fewshot.shots": (), "fewshot.dataset": None}
    options = {"standard": {}, "muP": {"mup_base_width": widths[0]}}
    axes = [cases("parametrization", options), width_axis]
    stages.append(
        Stage("coordinates", settings | short_run, axes, action=actions.check_coordinates)
    )
    views += [
        Plot(
            title=f"Coordinate check: {layer.replace('_', ' ')}",
            stage="coordinates",
            x="width",
            series="parametrization",
            metric=f"change/{layer}",
            y_label="RMS change after 4 steps",
            log_y=True,
        )
        for layer in ("last_block", "logits")
    ]
    return Experiment("Maximal update parametrization", stages, views)
