"""DeepViT's training on ImageNet (Zhou et al., 2021), with DeiT's augmentation.

    vit-jax train --config=deepvit:DeepViT-S --workdir=DIR

Published top-1 of S and L: 81.4 and 82.2.
"""

from ml_collections import ConfigDict

import vit_jax


def get_config(model: str = "DeepViT-S") -> ConfigDict:
    config = vit_jax.read_config(f"deit:{model}")
    config.pp.repeats = 1
    config.batch = 256
    config.base_lr = 5e-4
    config.warmup_epochs = 3
    return config
