"""DeiT's training on ImageNet alone (Touvron et al., 2021).

    vit-jax train --config=deit:DeiT-S/16 --workdir=DIR
    vit-jax train --config=deit:DeiT-S/16-distilled --config.distill.teacher=MODEL --workdir=DIR

Published top-1 of Ti, S and B: 72.2, 79.8 and 81.8; distilled from a RegNetY-16GF, 74.5, 81.2
and 83.4. Unlike DeiT's code, this warms up from 0, not 1e-6, and its random crop is ViT's.
"""

from ml_collections import ConfigDict


def get_config(model: str = "DeiT-S/16") -> ConfigDict:
    config = ConfigDict()
    config.dataset = "imagenet2012"
    config.pp = dict(crop=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    config.pp.update(resize="short-side", crop_fraction=0.875, filter="bicubic")
    config.pp.update(random_crop="inception", flip=True, augment="deit")

    config.model = dict(name=model, stochastic_depth=0.1)
    config.label_smoothing = 0.1
    config.distill = dict(kind="hard", weight=0.5)

    config.optimizer = "adamw"
    config.batch = 1024
    config.total_epochs = 300
    config.warmup_epochs = 5
    config.base_lr = 5e-4 * config.get_ref("batch") / 512
    config.final_lr = 1e-5
    config.decay_type = "cosine"
    config.weight_decay = 0.05
    config.grad_norm_clip = None
    config.average_decay = 0.99996  # EMA. The published results use the final weights.
    config.eval_every = 2500
    return config
