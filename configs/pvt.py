"""PVT's training on ImageNet (Wang et al., 2021), which is DeiT's with these changes.

    vit-jax train --config=pvt:PVT-Small --workdir=DIR

Published top-1 of Tiny, Small, Medium and Large: 75.1, 79.8, 81.2 and 81.7.
"""

from ml_collections import ConfigDict

import vit_jax


def get_config(model: str = "PVT-Small") -> ConfigDict:
    config = vit_jax.read_config(f"deit:{model}")
    if model in ("PVT-Medium", "PVT-Large"):
        config.model.stochastic_depth = 0.3
        config.grad_norm_clip = 1.0
    config.base_lr = 5e-4 * config.get_ref("batch") / 512
    config.average_decay = None
    return config
