"""MLP-Mixer's training on ImageNet alone (Tolstikhin et al., 2021), as big_vision has it.

    vit-jax train --config=mixer:Mixer-B/16 --workdir=DIR

Published top-1 of B/16: 76.4.
"""

from ml_collections import ConfigDict


def get_config(model: str = "Mixer-B/16") -> ConfigDict:
    config = ConfigDict()
    config.dataset = "imagenet2012"
    config.pp = dict(train="train[:99%]", val="train[99%:]", crop=224)
    config.pp.update(resize="short-side", crop_fraction=0.875)
    config.pp.update(random_crop="inception", flip=True, augment="medium2")

    config.model = dict(name=model, stochastic_depth=0.1, head_bias=-6.9)
    config.loss = "sigmoid"

    config.optimizer = "adamw"
    config.batch = 4096
    config.total_epochs = 300
    config.warmup_steps = 10_000
    config.base_lr = 1e-3
    config.decay_type = "linear"
    config.weight_decay = 0.1
    config.grad_norm_clip = 1.0
    config.eval_every = 2500
    return config
