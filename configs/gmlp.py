"""gMLP's training on ImageNet (Liu et al., 2021).

    vit-jax train --config=gmlp:gMLP-S/16 --workdir=DIR

Published top-1 of Ti, S and B: 72.3, 79.6 and 81.6. The paper has AutoAugment, where this has
DeiT's RandAugment.
"""

from ml_collections import ConfigDict

import vit_jax

STOCHASTIC_DEPTH = {"gMLP-Ti/16": 0.0, "gMLP-B/16": 0.2}


def get_config(model: str = "gMLP-S/16") -> ConfigDict:
    config = vit_jax.read_config(f"deit:{model}")
    config.model.stochastic_depth = STOCHASTIC_DEPTH.get(model, 0.05)
    config.pp.update(repeats=1, erase=0.0)
    config.batch = 4096
    config.warmup_epochs, config.warmup_steps = None, 10_000
    config.base_lr = 1e-3
    config.grad_norm_clip = 1.0
    config.average_decay = None
    return config
