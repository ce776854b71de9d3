"""Fine-tunes a checkpoint of "How to train your ViT?" (AugReg; Steiner et al., 2021).

    vit-jax train --config=augreg:R_Ti_16 --config.dataset=oxford_iiit_pet --workdir=DIR

The argument is a model, for its recommended ImageNet-21k checkpoint, or a whole file name.
Published ImageNet top-1 at 384 px: Ti_16 78.22, S_16 83.73, B_16 85.49, R50_L_32 85.99.
"""

from ml_collections import ConfigDict

import vit_jax

# Augmentation, weight decay, and the rate of both dropout and stochastic depth.
RECOMMENDED = {
    "Ti_16": ("none", 0.03, 0.0),
    "S_32": ("none", 0.1, 0.0),
    "S_16": ("light1", 0.03, 0.0),
    "B_32": ("light1", 0.1, 0.0),
    "B_16": ("medium1", 0.1, 0.0),
    "L_16": ("strong1", 0.1, 0.0),
    "R_Ti_16": ("none", 0.03, 0.0),
    "R26_S_32": ("light1", 0.1, 0.0),
    "R50_L_32": ("medium1", 0.1, 0.1),
}


def get_config(name: str = "") -> ConfigDict:
    if name in RECOMMENDED:
        augmentation, weight_decay, drop_rate = RECOMMENDED[name]
        name += f"-i21k-300ep-lr_0.001-aug_{augmentation}"
        name += f"-wd_{weight_decay}-do_{drop_rate}-sd_{drop_rate}"
    elif "-" not in name:
        raise vit_jax.UserError(
            f"Write augreg:MODEL, with one of {', '.join(RECOMMENDED)}, or a checkpoint's name."
        )

    config = vit_jax.read_config("vit:b16,oxford_iiit_pet")  # Table 4's short schedule.
    config.pretrained = name
    config.pretrained_dir = "gs://vit_models/augreg"
    config.dataset = None
    config.pp.train = "train"
    config.pp.val = "auto"
    config.pp.test = "auto"
    return config
