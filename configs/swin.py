"""Swin's training on ImageNet (Liu et al., 2021), which is DeiT's with these changes.

    vit-jax train --config=swin:Swin-T --workdir=DIR

Published top-1 of T, S and B: 81.3, 83.0 and 83.5.
"""

from ml_collections import ConfigDict

import vit_jax

STOCHASTIC_DEPTH = {"Swin-S": 0.3, "Swin-B": 0.5}


def get_config(model: str = "Swin-T") -> ConfigDict:
    config = vit_jax.read_config(f"deit:{model}")
    config.model.stochastic_depth = STOCHASTIC_DEPTH.get(model, 0.2)
    config.pp.repeats = 1
    config.warmup_epochs = 20
    config.base_lr = 5e-4 * config.get_ref("batch") / 512
    config.grad_norm_clip = 5.0
    config.average_decay = None
    return config
