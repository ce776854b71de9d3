"""Trains a linear classifier on the features of a frozen, pretrained model.

    vit-jax train --config=linear_probe --config.dataset=DIRECTORY --workdir=DIR

It has no augmentation, so each image's features are computed once. This recipe is not a published
one: docs/performance.md has what was measured.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.pretrained = "facebook/dinov2-small"
    config.linear_probe = True
    config.pp = dict(random_crop="none", flip=False)

    config.optimizer = "adamw"
    config.batch = 128
    config.total_epochs = 30
    config.base_lr = 3e-3
    config.decay_type = "cosine"
    return config
