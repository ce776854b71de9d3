"""T2T-ViT's training on ImageNet (Yuan et al., 2021), with DeiT's augmentation.

    vit-jax train --config=t2t:T2T-ViT-14 --workdir=DIR

Published top-1 of -14, -19 and -24: 81.5, 81.9 and 82.3.
"""

from ml_collections import ConfigDict

import vit_jax

# Learning rate and weight decay by depth. Shallower models use the default below.
BY_DEPTH = {"14": (5e-4, 0.05), "19": (5e-4, 0.065), "24": (5e-4, 0.065)}


def get_config(model: str = "T2T-ViT-14") -> ConfigDict:
    config = vit_jax.read_config(f"deit:{model}")
    learning_rate, config.weight_decay = BY_DEPTH.get(model.rpartition("-")[2], (1e-3, 0.03))
    config.batch = 512
    config.base_lr = learning_rate * config.get_ref("batch") / 512
    config.pp.update(repeats=1, crop_fraction=0.9)
    config.warmup_epochs = 10
    config.weights = "average"
    return config
