"""DINO's 100-epoch pre-training on ImageNet (Caron et al., 2021). It needs no labels.

    vit-jax train --config=dino --workdir=DIR

Published for S/16: 69.3 top-1 on ImageNet with k-NN, and 74.0 with a linear probe, both from the
teacher, which is the model that this run loads as. This config has not run at scale.

Checked against the README, main_dino.py and vision_transformer.py in facebookresearch/dino: those
results, every default of the `dino` group, the color jitter, the augmentation probabilities, and
the values below except these. Recalled: the blur's sigma, the solarization threshold, the
backbone's GELU, initialization and position interpolation, and the evaluation crop.
"""

from ml_collections import ConfigDict


def get_config(model: str = "ViT-S/16") -> ConfigDict:
    config = ConfigDict()
    config.dataset = "imagenet2012"
    config.pp = dict(crop=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    config.pp.update(resize="short-side", crop_fraction=0.875, filter="bicubic")
    config.pp.update(flip=True, val=None)
    config.model = dict(name=model, stochastic_depth=0.1, gelu="exact")
    config.model.update(initial_deviation=0.02, position_resize="bicubic")

    config.task = "dino"
    config.average_decay = 0.996  # The teacher's initial momentum.
    config.weights = "average"  # The teacher.

    config.optimizer = "adamw"
    config.batch = 512
    config.total_epochs = 100
    config.warmup_epochs = 10
    config.base_lr = 5e-4 * config.get_ref("batch") / 256
    config.final_lr = 1e-6
    config.decay_type = "cosine"
    config.weight_decay = 0.04
    config.final_weight_decay = 0.4
    config.grad_norm_clip = 3.0
    config.clip_per_parameter = True
    return config
