"""Trains a model from scratch on any dataset, with the fastest recipe that we have measured.

    vit-jax train --config=pretrain --config.dataset=imagenet2012 --workdir=DIR
    vit-jax train --config=pretrain:Swin-T --config.dataset=imagenet2012 --workdir=DIR

It is the plain ViT-S/16 with Muon in place of AdamW, and smaller images for most of the run.
For long runs on photographs, add its augmentation: --config.pp.augment=light2. This recipe has no
published result: docs/performance.md has what was measured.
"""

from ml_collections import ConfigDict


def get_config(model: str = "ViT-S/16") -> ConfigDict:
    config = ConfigDict()
    plain = dict(pool="mean", positions="sincos") if model.startswith("ViT-") else {}
    config.model = dict(name=model, **plain)
    config.pp = dict(random_crop="auto", flip=True)
    config.scales = (0.57, 0.57, 0.71, 0.71, 1.0)

    config.optimizer = "muon"
    config.batch = 256
    config.total_epochs = 90
    config.base_lr = 3e-3
    config.decay_type = "linear"
    config.weight_decay = 0.1
    return config
