"""Trained models side by side under attacks, shuffling and occlusion, and by shape bias.

    vit-jax sweep robustness --workdir=DIR --set data=DATASET --set cue_conflict=DIRECTORY

`models` lists any classifiers that know the data's classes. At `smoke`, it trains two of its own.
"""

import functools

from vit_jax.sweeps import Experiment, Robustness, Stage, actions, cases, presets

MODELS = ["google/vit-base-patch16-224", "timm/resnet50.a1_in1k"]


def get_experiment(
    scale: str, models: str = "", data: str = "", cue_conflict: str = ""
) -> Experiment:
    count, pgd_count = presets.select_by_scale(scale, (16, 8), (400, 100), (50_000, 1000))
    options = {"count": count, "pgd_count": pgd_count, "cue_conflict": cue_conflict or None}
    action = functools.partial(actions.robustness, **options)
    if scale == "smoke" and not models:
        own = cases(
            "model",
            {"ViT": presets.get_vit_settings(1, 16), "ResNet": presets.get_resnet_settings(1)},
        )
        first = Stage("train", presets.get_pretraining_settings(scale, data), [own])
        stages = [first, Stage("attack", {"dataset": data or "digits"}, after=first, action=action)]
    else:
        names = presets.parse_list_option(models, MODELS)
        given = cases("model", {name: {"pretrained": names[name]} for name in names})
        stages = [Stage("attack", {"dataset": data or "imagenet2012"}, [given], action=action)]
    return Experiment("Robustness", stages, [Robustness(title="Robustness", stage="attack")])
