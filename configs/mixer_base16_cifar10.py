"""Fine-tunes Google's Mixer-B/16 on CIFAR-10, with the choices of the released code.

    vit-jax train --config=mixer_base16_cifar10 --workdir=DIR

Published from ImageNet-21k: 96.8.
"""

from ml_collections import ConfigDict

import vit_jax


def get_config() -> ConfigDict:
    config = vit_jax.read_config("vit:b16,cifar10", {"pp.crop": 224, "base_lr": 0.03})
    config.pretrained = "Mixer-B_16"
    config.pretrained_dir = "gs://mixer_models/imagenet21k"
    return config
