"""The Perceiver's training on ImageNet (Jaegle et al., 2021).

    vit-jax train --config=perceiver --workdir=DIR

Published top-1: 78.0. The batch, the weight decay and RandAugment's strength are our choices.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.dataset = "imagenet2012"
    config.pp = dict(crop=224, resize="short-side", crop_fraction=0.875)
    config.pp.update(random_crop="inception", flip=True, augment="light2", mixup=0.0)
    config.model = dict(name="Perceiver")

    config.optimizer = "lamb"
    config.batch = 1024
    config.total_epochs = 120
    config.warmup_steps = 0
    config.base_lr = 4e-3
    config.decay_type = "step"
    config.drops = (84 / 120, 102 / 120, 114 / 120)
    config.weight_decay = 0.1
    config.eval_every = 2500
    return config
