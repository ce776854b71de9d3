"""A scaling law from four widths and four compute budgets. It is not in the ViT paper.

    vit-jax sweep scaling_law --workdir=DIR --set data=DATASET

It tunes the learning rate on the narrowest model by successive halving, transfers it with muP,
and trains each width once, with a cooldown for each budget. --set method=grid runs the baseline,
which trains four learning rates from scratch at every width and budget.
"""

from vit_jax import UserError
from vit_jax.sweeps import Experiment, Plot, ScalingLaw, Stage, Table, cases, grid, presets, seeds


def get_experiment(scale: str, data: str = "", method: str = "branches") -> Experiment:
    if method not in ("branches", "grid"):
        raise UserError(f"method must be branches or grid, not {method}.")
    widths = presets.select_by_scale(scale, [16, 32], [16, 32, 48, 64], [256, 384, 512, 768])
    budgets = presets.select_by_scale(
        scale, [5e8, 1e9], [7.5e10, 1.5e11, 3e11, 6e11], [1e19, 2e19, 4e19, 8e19]
    )
    exponents = presets.select_by_scale(scale, [2, 3], range(1, 5), range(-2, 2))
    batch, warmup_steps = presets.select_by_scale(scale, (32, 1), (64, 20), (4096, 2000))
    settings = presets.get_pretraining_settings(scale, data) | {"batch": batch}
    width_axis = cases("width", {x: presets.get_width_settings(scale, x) for x in widths})
    learning_rates = grid({"base_lr": [1e-3 * 2**exponent for exponent in exponents]})
    if method == "grid":
        axes = [width_axis, grid({"total_flops": budgets}), learning_rates]
        stages = [Stage("study", settings, axes)]
    else:
        settings |= {"decay_type": "constant", "cooldown_fraction": 0.5}
        settings |= {"warmup_steps": warmup_steps, "mup_base_width": widths[0]}
        tune = Stage(
            "tune",
            settings | width_axis[0].settings,
            [grid({"total_flops": budgets[:2]}), learning_rates],
            budgets="total_flops",
            halving=2,
            by="val/loss",
        )
        axes = [width_axis, grid({"total_flops": budgets}), seeds(3 if scale == "small" else 1)]
        study = Stage("study", {}, axes, best_of=tune, by="val/loss", budgets="total_flops")
        stages = [tune, study]
    metric = "val/loss" if scale == "paper" else "eval/loss"
    options = dict(stage="study", metric=metric, choosing=("base_lr",) * (method == "grid"))
    views = [
        Plot(title="Loss against compute", x="total_flops", series="width", **options),
        Table(title="Loss", rows="width", columns="total_flops", **options),
        ScalingLaw(title="Scaling law", **options),
    ]
    return Experiment("Scaling law", stages, views)
