"""Masked autoencoder pre-training on ImageNet (He et al., 2022). It needs no labels.

    vit-jax train --config=mae:ViT-L/16 --workdir=DIR

Published for L/16 after these 800 epochs: 85.4 top-1 on ImageNet after fine-tuning. This config
has not run at scale.

Checked against PRETRAIN.md and main_pretrain.py in facebookresearch/mae: that result, the mask
ratio, the normalized targets, the crop, the normalization, the batch size, the schedule and the
weight decay. Recalled: the decoder's size, the GELU, the cosine decay, the absence of gradient
clipping, and the evaluation crop.

It differs from the authors' code in two ways: the class and mask tokens have no weight decay,
and the encoder's sine-cosine frequencies are those of `plain_vit`.
"""

from ml_collections import ConfigDict


def get_config(model: str = "ViT-B/16") -> ConfigDict:
    config = ConfigDict()
    config.dataset = "imagenet2012"
    config.pp = dict(crop=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    config.pp.update(resize="short-side", crop_fraction=0.875, filter="bicubic")
    config.pp.update(random_crop="inception", flip=True)
    config.model = dict(name=model, positions="sincos", gelu="exact")

    config.task = "mae"
    config.mae = dict(mask_ratio=0.75, normalize_targets=True, crop_area=(0.2, 1.0))
    config.mae.update(decoder_depth=8, decoder_width=512, decoder_heads=16)

    config.optimizer = "adamw"
    config.adam_beta2 = 0.95
    config.batch = 4096
    config.total_epochs = 800
    config.warmup_epochs = 40
    config.base_lr = 1.5e-4 * config.get_ref("batch") / 256
    config.decay_type = "cosine"
    config.weight_decay = 0.05
    config.grad_norm_clip = None
    config.eval_every = 5000
    return config
