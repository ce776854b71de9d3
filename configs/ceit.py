"""CeiT's training on ImageNet (Yuan et al., 2021), which is DeiT's.

    vit-jax train --config=ceit:CeiT-S --workdir=DIR

Published top-1 of T and S: 76.4 and 82.0.
"""

from ml_collections import ConfigDict

import vit_jax


def get_config(model: str = "CeiT-S") -> ConfigDict:
    config = vit_jax.read_config(f"deit:{model}")
    config.base_lr = 5e-4 * config.get_ref("batch") / 512
    return config
