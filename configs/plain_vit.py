"""The ViT-S/16 of "Better plain ViT baselines for ImageNet-1k" (Beyer et al., 2022).

    vit-jax train --config=plain_vit --workdir=DIR

Published ImageNet top-1: 76.5 in these 90 epochs, 78.5 in 150, and 80.0 in 300.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.dataset = "imagenet2012"
    config.pp = dict(train="train[:99%]", val="train[99%:]", crop=224)
    config.pp.update(random_crop="inception", flip=True, resize="short-side", crop_fraction=0.875)
    config.pp.augment = "light2"  # RandAugment(2, 10), and mixup 0.2.

    config.model = dict(name="ViT-S/16", pool="mean", positions="sincos", pre_logits=True)

    config.optimizer = "adamw"
    config.optim_dtype = "bfloat16"
    config.batch = 1024
    config.total_epochs = 90
    config.warmup_steps = 10_000
    config.base_lr = 1e-3
    config.decay_type = "cosine"
    config.weight_decay = 0.1  # big_vision's 1e-4, which is not multiplied by base_lr.
    config.grad_norm_clip = 1.0
    config.eval_every = 2500
    return config
