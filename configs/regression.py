r"""Fine-tunes any pretrained model to predict numeric columns of a table.

    vit-jax train --config=regression --config.dataset=TABLE.csv \
        --config.regression.targets=A,B --workdir=DIR

It has the optimizer of `finetune`. Crops and flips are off, because they change targets such as
counts, positions and angles. This recipe is not a published one.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.task = "regression"
    config.pretrained = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"

    config.pp = ConfigDict()
    config.pp.random_crop = "none"
    config.pp.flip = False
    config.pp.resize = "squash"
    config.pp.crop_fraction = 1.0

    config.optimizer = "adamw"
    config.batch = 16
    config.base_lr = 1.2e-4
    config.decay_type = "linear"
    config.layer_decay = 0.85
    config.head_lr_factor = 16.0
    return config
