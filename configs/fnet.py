"""Trains an FNet (Lee-Thorp et al., 2021) on ImageNet's patches.

    vit-jax train --config=fnet:FNet-B/16 --workdir=DIR

FNet is a text model, with no published recipe or result for images. This is DeiT's recipe, with
the lower learning rate and gradient clipping that post-norm blocks usually need.
"""

from ml_collections import ConfigDict

import vit_jax


def get_config(model: str = "FNet-B/16") -> ConfigDict:
    config = vit_jax.read_config(f"deit:{model}")
    config.base_lr = 1e-4 * config.get_ref("batch") / 512
    config.grad_norm_clip = 1.0
    return config
