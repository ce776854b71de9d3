"""The paper's self-supervised pre-training (4.6 and B.1.2). It needs no labels.

    vit-jax train --config=masked_patches --config.dataset=IMAGES --workdir=DIR
    vit-jax train --config=finetune --config.pretrained=DIR --config.dataset=LABELED --workdir=DIR2

Published for B/16 from JFT: 79.9 top-1 on ImageNet after fine-tuning, 2 points above training from
scratch. Most of the gain comes in the first 100,000 steps. The paper does not state the weight
decay or the crop, so these are those of its supervised runs.
"""

from ml_collections import ConfigDict


def get_config(model: str = "ViT-B/16") -> ConfigDict:
    config = ConfigDict()
    config.pp = dict(crop=224, random_crop="inception", flip=True)
    config.model = dict(name=model)

    config.task = "masked-patches"
    config.masking = dict(target="colour", rate=0.5)

    config.optimizer = "adamw"
    config.batch = 4096
    config.total_steps = 1_000_000
    config.warmup_steps = 10_000
    config.base_lr = 2e-4
    config.decay_type = "cosine"
    config.weight_decay = 0.1
    config.grad_norm_clip = None
    config.eval_every = 10_000
    return config
